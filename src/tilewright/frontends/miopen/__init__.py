"""MIOpen driver command lines, such as `convbfp16 -n 32 -c 256 -F 4`, as a source."""
