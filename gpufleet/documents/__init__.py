"""Reads and validates the files that users write. Errors give the file and line."""

from gpufleet.documents.conversion import Seconds, convert, nearest, suggest, unknown_key
from gpufleet.documents.files import path_from, read_text
from gpufleet.documents.located import Located, Source
from gpufleet.documents.yaml_text import MAX_YAML_BYTES, dump_yaml, load_yaml, parse_documents, parse_yaml

__all__ = [
    "MAX_YAML_BYTES",
    "Located",
    "Seconds",
    "Source",
    "convert",
    "dump_yaml",
    "load_yaml",
    "nearest",
    "parse_documents",
    "parse_yaml",
    "path_from",
    "read_text",
    "suggest",
    "unknown_key",
]
