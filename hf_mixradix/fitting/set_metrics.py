"""The former home of `LARGEST_SET`. Import it from `metrics`."""

from .metrics import LARGEST_SET as LARGEST_SET
