"""Uses a live viewer as a person does: by its labels, with the mouse, and by looking at its pixels."""

import re

from playwright.sync_api import expect


class Timeline:
    def __init__(self, container):
        """The container is a notebook's cell, or the body of a saved page."""
        self.page, self.container = container.page, container
        self.root = container.locator(".gp-viewer")
        self.canvas = self.root.locator(".gp-events")
        self.tooltip, self.details = self.root.get_by_role("tooltip"), self.root.locator(".gp-details")
        self.status = self.root.get_by_role("status")
        self.root.locator(".gp-when-idle, .gp-status b").wait_for(state="attached")
        self.root.locator(".xtick").first.wait_for(state="attached")

    def settle(self):
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    @property
    def range(self):
        """The times at the two ends of the axis."""
        self.settle()
        return tuple(self.root.locator(".gp-frame").evaluate("plot => plot.layout.xaxis.range"))

    def label(self, text):
        return self.root.locator(".gp-label").filter(has_text=re.compile(f"^{re.escape(text)}$"))

    def point(self, row, time):
        """Where on the screen a time lies, in the row with this label."""
        self.canvas.scroll_into_view_if_needed()
        (start, end), box, line = self.range, self.canvas.bounding_box(), self.label(row).bounding_box()
        return box["x"] + box["width"] * (time - start) / (end - start), line["y"] + line["height"] / 2

    def hover(self, row, time):
        self.page.mouse.move(*self.point(row, time))

    def click(self, row, time):
        self.page.mouse.click(*self.point(row, time))

    def drag(self, row, start, end, release=True):
        first, last = self.point(row, start), self.point(row, end)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        self.page.mouse.move(*last, steps=4)
        if release:
            self.page.mouse.up()

    def select(self, row, start, end):
        self.page.keyboard.down("Shift")
        self.drag(row, start, end)
        self.page.keyboard.up("Shift")
        expect(self.status).to_contain_text("selected")

    def pixel(self, row, time, lower=5):
        """Red, green, blue and opacity, a little below the row's middle so as to miss the text."""
        x, y = self.point(row, time)
        return self.canvas.evaluate(
            """(canvas, [x, y]) => {
                const box = canvas.getBoundingClientRect(), scale = canvas.width / box.width;
                const at = [(x - box.left) * scale, (y - box.top) * scale].map(Math.floor);
                return [...canvas.getContext("2d").getImageData(...at, 1, 1).data];
            }""",
            [x, y + lower],
        )

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def pane(self, table):
        """Opens the table with this title."""
        tab = self.page.locator(".gp-tab", has_text=re.compile(f"^{table}"))
        pane = self.root.locator(".gp-pane").filter(has=tab)
        if pane.locator(tab).get_attribute("aria-pressed") != "true":
            pane.locator(tab).click()
        return pane

    def table(self, title):
        """Each row as a dictionary of texts."""
        head, *rows = self.pane(title).locator("tr").evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        ) or [[]]
        return [dict(zip(head, row, strict=True)) for row in rows]

    def facts(self):
        expect(self.details).to_be_visible()
        names, values = (self.details.locator(tag).all_text_contents() for tag in (".gp-name", ".gp-value"))
        return dict(zip(names, values, strict=True))
