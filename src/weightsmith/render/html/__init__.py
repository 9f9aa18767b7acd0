"""A report as one page that needs no network."""

from weightsmith.render.html.page import check_page_support, write_page

__all__ = ["check_page_support", "write_page"]
