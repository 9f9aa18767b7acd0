from tests.storage.fixtures import bucket, s3, web  # noqa: F401
