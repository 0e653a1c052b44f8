"""The report as a browser parses it, and its table as the terminal shows it."""

import re
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.checked, self._texts = [], [], [], []
        self.feed(path.read_text("utf-8"))
        self.text = "".join(self._texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if "checked" in dict(attributes):
            self.checked.append(dict(attributes)["id"])

    def handle_data(self, data):
        self._texts.append(data)


def printed_rows(output):
    """The cells by the name of their row. A wide table is printed in several blocks."""
    rows = {}
    for name, *cells in (re.split(" {3,}", line) for line in output.splitlines()):
        if cells:
            rows.setdefault(name, []).extend(cells)
    return rows
