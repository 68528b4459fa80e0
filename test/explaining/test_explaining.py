"""The report with its times, its web page in a real browser, the profiler, and the check against eager."""

import html
import linecache
import re
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from torch import nn

import aicomp
from aicomp.dialects import graph
from aicomp.passes.graph.rewrite import pattern, rewrite

HOSTILE = "</script><img src=x onerror=document.title='taken'>{{7*7}}&amp;\x1b[2J"
SOURCE = f"""
def forward(self, x):
    for layer in self.layers:
        x = x + layer(x).softmax(0)  # {HOSTILE}
    return x.digamma().cumsum(0)
"""


@pytest.fixture(scope="module")
def report():
    """Of 30 layers, whose class, file and source line all have a name that a page might obey."""
    linecache.cache[HOSTILE] = (len(SOURCE), None, SOURCE.splitlines(keepends=True), HOSTILE)
    exec(compile(SOURCE, HOSTILE, "exec"), scope := {"__name__": __name__})
    model = type(HOSTILE, (nn.Module,), {"forward": scope["forward"]})().eval()
    model.layers = nn.ModuleList(nn.Linear(96, 96) for _ in range(30))
    with torch.no_grad():
        return aicomp.explain(aicomp.compile(model), torch.rand(200, 96))


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("it needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--no-sandbox", "--disable-background-networking", "--window-size=1400,900"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_text_has_times_and_nothing_that_steers_a_terminal(report):
    assert len(report.seconds) == len(report.kernels) >= 30 and all(report.seconds)
    assert re.search(r"s in kernels, as medians of \d+ calls.*Costliest", str(report), re.DOTALL)
    assert "\x1b" not in str(report) and r"\x1b[2J" in str(report)


def test_the_page_in_a_browser(report, browser, tmp_path):
    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    def click(label):
        browser.find_element(By.XPATH, f"//button[starts-with(., '{label}')]").click()

    report.save(tmp_path / "a page.html")
    browser.get((tmp_path / "a page.html").as_uri())
    WebDriverWait(browser, 60).until(lambda _: find("#views button"))
    assert find("#title")[0].get_attribute("textContent") == HOSTILE
    assert len(find("#timeline div")) == len(report.kernels)
    find("input")[0].send_keys("addmm")
    find("#view tr[data-kernel]")[0].click()
    assert f"layer(x).softmax(0)  # {HOSTILE}" in find("#detail .own")[0].get_attribute("textContent")
    for level, text in {"graph": "graph.matmul", "linalg": "linalg.generic", "affine": "vector.", "asm": "ret"}.items():
        click(level)
        assert text in find("#detail pre")[0].get_attribute("textContent")
    click("Fusion")
    assert len(find("#view g")) == len(report.kernels)
    click("Roofline")
    assert find("#view circle.alike") and find("#view .roof")
    click("Memory")
    assert len(find("#view rect")) >= 29
    click("In PyTorch (1)")
    assert "aten.digamma" in find("#view")[0].text
    assert not find("img") and browser.title != "taken" and not browser.get_log("browser")
    assert not browser.execute_script("return performance.getEntriesByType('resource')")


def test_a_notebook_gets_the_page_in_a_frame(browser, tmp_path):
    fast = aicomp.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert "<!doctype html>" in html.unescape(aicomp.explain(fast)._repr_html_())
    fast(torch.ones(9))
    (tmp_path / "notebook.html").write_text(aicomp.explain(fast)._repr_html_(), encoding="utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    browser.switch_to.frame(0)
    WebDriverWait(browser, 60).until(lambda _: browser.find_elements(By.CSS_SELECTOR, "#views button"))
    browser.find_element(By.XPATH, "//button[. = 'Fusion']").click()
    assert {"sin", "cos"} <= set(re.findall("sin|cos", browser.find_element(By.ID, "view").text))


@torch.no_grad()
def test_the_profiler_lists_kernels_only_on_request():
    def kernels(profile):
        return [event for event in profile.events() if event.name.startswith("aicomp::")]

    fast, x = aicomp.compile(lambda x: (x @ x).sort().values), torch.randn(200, 200)
    fast(x)
    with torch.profiler.profile() as plain:
        fast(x)
    with aicomp.profile_kernels(), torch.profiler.profile() as named, torch.profiler.record_function("the call"):
        fast(x)
    assert not kernels(plain) and len(kernels(named)) == len(aicomp.explain(fast).kernels)
    assert re.fullmatch(r"aicomp::kernel_\d+ \(mm\)", kernels(named)[0].name)
    call = next(event.time_range for event in named.events() if event.name == "the call")
    assert call.start <= kernels(named)[-1].time_range.end and kernels(named)[0].time_range.start <= call.end


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        x += self.calls.add_(1)
        return (x.sort().values.tanh() + torch.rand(x.shape)).sort(0).values.exp()


def test_a_check_has_the_effects_of_one_call():
    model, twin, ours, theirs = Noisy().eval(), Noisy(), torch.zeros(4, 40), torch.zeros(4, 40)
    torch.manual_seed(0)
    result = aicomp.check(aicomp.compile(model), ours)
    torch.manual_seed(0)
    torch.testing.assert_close((result, ours, model.calls), (twin(theirs), theirs, twin.calls))


def test_a_check_names_the_first_kernel_that_differs():
    rule = pattern("unary")(lambda op: graph.unary(op.input, "erf") if op["fn"] in ("tanh", "exp") else None)
    with aicomp.register_pass(lambda module: rewrite(module, [rule])):
        fast = aicomp.compile(Noisy().eval())
        fast(torch.randn(3, 30))
        with pytest.raises(aicomp.MismatchError, match=r"result 0, float32\[4, 40\], differs from eager's") as caught:
            aicomp.check(fast, torch.randn(4, 40))  # In code for any size.
        assert "aten.tanh" in caught.value.kernel.operations
        aicomp.check(fast, torch.randn(4, 40), tolerance=10)
