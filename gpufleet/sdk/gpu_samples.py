"""What an exporter says of a card, under dcgm-exporter's names."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

FAULT = "fault"  # a metric that no exporter has, whose label of the same name says what is wrong


class Metric(StrEnum):
    UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
    ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    MEMORY_USED = "DCGM_FI_DEV_FB_USED"
    MEMORY_FREE = "DCGM_FI_DEV_FB_FREE"
    MEMORY_RESERVED = "DCGM_FI_DEV_FB_RESERVED"
    TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
    POWER = "DCGM_FI_DEV_POWER_USAGE"
    LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
    LAST_XID_RENAMED = "DCGM_FI_DEV_XID_ERROR"
    REMAP_FAILURE = "DCGM_FI_DEV_ROW_REMAP_FAILURE"


class Sample(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float
