"""A page or a table about a whole batch, which the next run into the same folder may write again."""

from weightsmith.batch.receipts import (
    Receipt,
    output_stamps,
    place_hash,
    read_receipt,
    receipt_location,
    write_receipt,
)
from weightsmith.storage.locations import exists


def is_summary(location: str, out_dir: str | None) -> bool:
    """Say whether a run into `out_dir` wrote this file, and it has not changed since."""
    if out_dir is None or not exists(location):
        return False
    receipt = read_receipt(_receipt_location(location, out_dir))
    return receipt is not None and receipt.outputs == output_stamps(location)


def record_summary(location: str, out_dir: str | None) -> None:
    if out_dir is not None:
        receipt = Receipt(source=place_hash(out_dir), inputs={}, options={}, outputs=output_stamps(location))
        write_receipt(_receipt_location(location, out_dir), receipt)


def _receipt_location(location: str, out_dir: str) -> str:
    return receipt_location(out_dir, "summaries", place_hash(location))
