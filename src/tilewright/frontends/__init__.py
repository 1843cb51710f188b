"""Front ends translate a source program to Graph IR. They give no op a meaning of their own."""
