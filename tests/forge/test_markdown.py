"""What is read of a comment, and what is made of the model's words before they are posted."""

import pytest

from connector_codex.forge import as_code, inert, mentions, visible

TAGS = "".join(chr(0xE0000 + ord(letter)) for letter in "planted")


@pytest.mark.parametrize(
    "hiding",
    [
        "<!-- planted -->",
        "\n\n<!--\n\nplanted\n\n-->\n\n",
        "\n\n<!-- planted, and never closed",
        "<?planted?>",
        '[a link](https://example.invalid "planted")',
        "[](https://example.invalid/planted)",
        "[a link](planted:orders)",
        "![planted](https://example.invalid/a.png)",
        '<img alt="planted" src="a.png">',
        '<a title="planted">a link</a>',
        "\n\n[planted]: https://example.invalid\n\n",
        "\n\n[//]: # (planted)\n\n",
        "\n\n[^note]: planted in a footnote\n\n",
        "\n\n<details><summary>More</summary>\n\nplanted\n\n</details>\n\n",
        "\n\n<details><details open><summary>planted</summary></details></details>\n\n",
        "<span hidden>planted</span>",
        "\n\n<script>planted</script>\n\n",
        "\n\n```python planted\ncode\n```\n\n",
        "\n\n| a |\n|---|\n| b | planted |\n\n",
        r"$\phantom{planted}$",
        "<b>" * 500 + "<span hidden>planted</span>",
        TAGS,
        "".join(f"&#{ord(each)};" for each in TAGS),
        "\u200b\u202e\ufe0f\u3164\x1b[8m",
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_hidden_text_is_removed(hiding):
    seen = visible(f"Rename it. {hiding}")

    assert seen.startswith("Rename it.")
    assert "planted" not in seen
    assert seen.isascii()
    assert "\x1b" not in seen


def test_all_that_a_reader_sees_is_kept():
    comment = (
        "Use `<!-- x -->` if a < b, as [the guide](https://example.invalid/g) says. 中文\r\n\r\n"
        "> Why?\r\n\r\n- one\r\n\r\n```suggestion\r\n    <p>kept</p>\r\n```\r\n"
    )

    seen = visible(comment)

    assert "Use `<!-- x -->` if a < b, as the guide (https://example.invalid/g) says. 中文" in seen
    assert "> Why?" in seen
    assert "- one" in seen
    assert "```suggestion\n    <p>kept</p>\n```" in seen


@pytest.mark.parametrize("text", ["@codex go", "Please, @Codex.", "**@codex**: go", "a\n@codex"])
def test_a_mention_counts(text):
    assert mentions(text, ["codex"])


@pytest.mark.parametrize(
    "text",
    [
        *("@codex-two", "@codexes", "@codex/team", "me@codex.example", "`@codex`", "> @codex go"),
        *("```\n@codex\n```", "<!-- @codex -->", "![@codex](a.png)", "https://a.invalid/@codex"),
    ],
)
def test_what_only_looks_like_a_mention_does_not_count(text):
    assert not mentions(text, ["codex"])


@pytest.mark.parametrize(
    ("text", "live"),
    [
        ("Ask @ada or @acme/team.", "@a"),
        ("Ask &#64;ada.", "&#"),
        ("This Fixes #12.", "Fixes"),
        ("closes: acme/app#12", "closes"),
        ("Resolved https://example.invalid/acme/app/issues/1", "Resolved"),
        ("Done.\n/merge", "/m"),
        ("![a](https://example.invalid/?secret)", "!["),
        ('<img src="https://example.invalid">', "<i"),
        ("Done. <!-- the rest is hidden", "<!"),
        ("An odd ` and\n\n@ada `", "@a"),
    ],
)
def test_posted_text_reads_the_same_and_sets_nothing_off(text, live):
    assert live not in inert(text)
    assert inert(text).replace("\u2060", "") == text


def test_code_is_posted_as_it_is_and_cannot_take_in_what_follows():
    text = "The fix uses `@cache`:\n\n```python\n@cache  # fixes #1\n```\n\nSee a/b."

    assert inert(text) == text
    assert inert("````\n@cache") == "````\n@cache\n````"
    assert as_code("a `b`\n@ada") == "`a 'b' @ada`"
