"""Raw job output, made into lines that are safe to show."""

from gpufleet.views.logs.decoder import LogDecoder, LogLine

__all__ = ["LogDecoder", "LogLine"]
