from spwood_data.formatting import format_count, format_list


def test_format_count_pluralizes_all_but_one():
    assert [format_count(count, "image") for count in (0, 1, 2000)] == [
        "0 images",
        "1 image",
        "2,000 images",
    ]
    assert (format_count(2, "box"), format_count(2, "class")) == ("2 boxes", "2 classes")


def test_format_list_counts_items_after_the_third():
    assert (format_list("abc"), format_list("abcde")) == ("a, b, c", "a, b, c and 2 more")
