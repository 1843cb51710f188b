"""`tilewright.explain`: what the compiler made of a model, as data, as text and as a web page."""
