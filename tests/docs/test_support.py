import support_table


def test_the_page_is_fresh():
    assert support_table.PAGE.read_text() == support_table.fresh_page(), (
        "docs/support.md is stale. Run: source scripts/software-vulkan.sh && python tools/support_table.py"
    )
