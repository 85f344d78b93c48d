"""Files that people write: read however they were saved, and checked with errors that give file and line."""

from gpufleet.documents.conversion import Seconds, check_keys, convert, nearest, suggest
from gpufleet.documents.files import path_from, read_text
from gpufleet.documents.located import Located, Source
from gpufleet.documents.parsing import load_yaml, parse_documents, parse_yaml

__all__ = [
    "Located",
    "Seconds",
    "Source",
    "check_keys",
    "convert",
    "load_yaml",
    "nearest",
    "parse_documents",
    "parse_yaml",
    "path_from",
    "read_text",
    "suggest",
]
