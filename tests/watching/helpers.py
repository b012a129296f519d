import json
from html.parser import HTMLParser

from oxjax.config.load import save_config
from tests.helpers import tiny

MARKUP = '</pre></title><script>alert(1)</script><img src="x" onerror=alert(1)> &amp; {{ 7 * 7 }} "\''


def made_up(folder, records, overrides=None):
    """A run folder, with no training."""
    (folder / "checkpoints").mkdir(parents=True)
    save_config(tiny(overrides), folder / "config.json")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def values(self, tag, attribute):
        return [found[attribute] for name, found in self.tags if name == tag and attribute in found]

    def lines(self, tag="polyline"):
        return [[tuple(map(float, p.split(","))) for p in line.split()] for line in self.values(tag, "points")]
