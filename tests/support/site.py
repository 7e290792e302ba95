"""Reading the site as a crawler does."""

from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.text, self._open, self._texts = [], "", [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.links += filter(None, [attributes.get("href")])
        self._open.append((tag, attributes.get("class", "").split(), len(self.text)))

    def handle_endtag(self, tag):
        while self._open:
            opened, classes, start = self._open.pop()
            self._texts.append(({opened, *classes}, self.text[start:].strip()))
            if opened == tag:
                return

    def handle_data(self, data):
        self.text += data

    def texts(self, *names):
        """Of the elements that have each of these as their tag or a class."""
        return [text for found, text in self._texts if found.issuperset(names)]


def crawl(folder):
    """Every file that the first page leads to. Fails on a dead link, and on one that leaves the folder."""
    found = [folder.resolve() / "index.html"]
    for page in (path for path in found if path.suffix == ".html"):
        for link in (urlsplit(link) for link in Page(page).links):
            if not link.scheme:
                target = (page.parent / unquote(link.path)).resolve()
                assert target.is_file() and target.is_relative_to(folder.resolve()), (page.name, link.path)
                found += [] if target in found else [target]
    return found
