"""Reports as strict JSON."""

import json
import math

from weightsmith.core.report import Report


def to_json(report: Report) -> str:
    """Return the report as JSON, in which NaN and infinity are the strings "nan", "inf" and "-inf"."""
    return json.dumps(_strict(report.to_dict()), indent=2)


def _strict(value: object) -> object:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
