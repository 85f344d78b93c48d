"""API objects, with only the fields that are used: the decoder skips the rest without building it."""
