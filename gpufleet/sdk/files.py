"""Reading the user's files, and writing private ones."""

from gpufleet.documents import Located, convert, load_yaml, path_from, read_text
from gpufleet.storage import make_private_folder, set_aside

__all__ = ["Located", "convert", "load_yaml", "make_private_folder", "path_from", "read_text", "set_aside"]
