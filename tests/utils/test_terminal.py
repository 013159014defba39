import io

from rich.console import Console

from longspan.utils.terminal import progress_bar


def test_without_a_terminal_it_prints_lines_until_it_is_done():
    with progress_bar(Console(file=(out := io.StringIO())), "[red]a\x1b", 4, interval=-1) as bar:
        bar.report(0, "waiting")
        bar.report(1)
        bar.report(4)
    assert out.getvalue().splitlines() == ["[red]a\\x1b (waiting)", "[red]a\\x1b (25% done)"]


def test_on_a_terminal_it_shows_from_the_first_report_to_the_last():
    console = Console(file=(out := io.StringIO()), force_terminal=True, force_interactive=True)
    with progress_bar(console, "[red]reading", 4) as bar:
        assert not out.getvalue()
        bar.report(0)
        assert "[red]reading" in out.getvalue()
        bar.report(4)
        ended = out.getvalue()
    assert out.getvalue() == ended
