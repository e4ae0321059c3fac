"""Drive the dashboard in Chromium."""

import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*QUIET.split(), "--disable-sync"])


class Tab:
    """A page that keeps its errors, and the requests that are not for this machine."""

    def __init__(self, browser):
        self.page = browser.new_page(viewport={"width": 1200, "height": 1500})
        self.errors, self.outside = [], []
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.route(_leaves_the_machine, self._refuse)

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()


def _leaves_the_machine(url):
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and parts.hostname != "127.0.0.1"


class Board:
    """One dashboard, as its user sees it."""

    def __init__(self, node):
        self.node = node
        self.plot = node.locator(".ar-plot")

    def rows(self):
        return self.plot.locator(".ytick text").all_text_contents()

    def labels(self):
        return self.plot.locator(".annotation-text").all_text_contents()

    def window(self):
        return self.plot.evaluate("plot => plot.layout.xaxis.range")

    def shapes(self, name):
        return self.plot.evaluate("(plot, name) => (plot.layout.shapes ?? []).filter((s) => s.name === name)", name)

    def bars(self, style):
        """Count the bars of a style. Each is five points: four corners and a gap."""
        return self.plot.evaluate("(plot, name) => plot.data.find((t) => t.name === name).x.length / 5", style)

    def lines(self, panel, look):
        rows = self.node.locator(f".ar-{panel} tr.ar-{look}").all()
        return [row.locator("td").all_text_contents() for row in rows]

    def panel(self, name):
        return self.node.locator(f".ar-{name}")

    def selected_source(self):
        return [line[1].strip() for line in self.lines("source", "selected")]

    def selected_rows(self):
        return [self.rows()[band["y0"]] for band in self.shapes("selected row")]

    def selected_box(self):
        """Return the row of the box around the selected call, and the time at its middle."""
        (box,) = self.shapes("selected")
        return int(box["y0"]), (box["x0"] + box["x1"]) / 2

    def layout(self):
        """Return the place and the size of each part, within the dashboard."""
        script = """(node) => [...node.querySelectorAll(".ar-verdict, .ar-plot, .ar-tools, .ar-panel")].map((part) => {
          const [outer, { x, y, width, height }] = [node.getBoundingClientRect(), part.getBoundingClientRect()];
          return [part.className, ...[x - outer.x, y - outer.y, width, height].map(Math.round)];
        })"""
        return self.node.evaluate(script)

    def narrow(self):
        self.node.page.mouse.move(0, 0)
        self.node.page.set_viewport_size({"width": 700, "height": 1500})
        for plot in self.node.locator(".js-plotly-plot").element_handles():
            self.node.page.wait_for_function("plot => plot.layout.width === plot.clientWidth", arg=plot)

    def cut_off(self):
        """List the texts that reach beyond the dashboard's sides. A panel's table may scroll instead."""
        script = """(node) => [...node.querySelectorAll(":not(style, .ar-body table, .ar-body table *)")]
          .filter((part) => {
            const [outer, { left, right, width }] = [node.getBoundingClientRect(), part.getBoundingClientRect()];
            return part.textContent && width && (left < outer.left - 1 || right > outer.right + 1);
          }).map((part) => part.textContent)"""
        return self.node.evaluate(script)

    def wait_for_update(self):
        drawn = self.node.get_attribute("data-drawn")
        expect(self.node).not_to_have_attribute("data-drawn", drawn)

    def press(self, button):
        self.node.get_by_role("button", name=button, exact=True).click()

    def point(self, row, time):
        """Return the screen position of a time in a row."""
        self.plot.scroll_into_view_if_needed()
        area, (start, end) = self.plot.locator(".nsewdrag").bounding_box(), self.window()
        x = area["x"] + area["width"] * (time - start) / (end - start)
        return x, area["y"] + area["height"] * (row + 0.65) / len(self.rows())

    def click(self, row, time):
        self.node.page.mouse.click(*self.point(row, time))

    def hover(self, row, time):
        self.node.page.mouse.move(*self.point(row, time))
        return self.node.locator(".ar-tip > div").all_text_contents()

    def drag(self, start, end):
        self._drag(self.point(0, start), self.point(0, end))

    def pan(self, start, end):
        """Drag the time axis. Both places are shares of its length."""
        self.plot.scroll_into_view_if_needed()
        area = self.plot.locator(".nsewdrag").bounding_box()
        self._drag(*((area["x"] + share * area["width"], area["y"] + area["height"] + 10) for share in (start, end)))

    def _drag(self, source, target):
        mouse = self.node.page.mouse
        mouse.move(*source)
        mouse.down()
        mouse.move(*target, steps=3)
        mouse.up()
