import sys

from gpufleet.providers.kubernetes.api import reflector

sys.modules[__name__] = reflector
