"""Reads a scheduler's /metrics."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.web import Web


class Scrape:
    def __init__(self, url):
        with Web(url) as web:
            self.text = web.get("/metrics").raise_for_status().text

    def samples(self, name, **labels):
        """Parses only the lines that are asked for, as the whole page takes a while."""
        lines = [line for line in self.text.splitlines() if line.startswith(name + "{")]
        parsed = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
        return [sample for sample in parsed if sample.labels.items() >= labels.items()]

    def sum(self, name, **labels):
        """None if there is no such series."""
        samples = self.samples(name, **labels)
        return sum(sample.value for sample in samples) if samples else None
