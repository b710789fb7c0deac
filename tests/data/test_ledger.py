import pandas as pd

from fairderm.data.ledger import update_ledger


def build_table(*clusters):
    """Return a table with one cluster per argument, whose letters are its images."""
    rows = [(image, image.upper(), cluster) for cluster in clusters for image in cluster]
    return pd.DataFrame(rows, columns=["image", "content", "cluster"]).assign(overlap=False)


def get_values(ledger, column):
    return ledger.set_index("image")[column].to_dict()


def test_new_clusters_are_numbered_by_smallest_image_name():
    ledger = update_ledger(build_table("yc", "z", "xb"), None)
    assert get_values(ledger, "cluster") == {"b": 0, "x": 0, "c": 1, "y": 1, "z": 2}
    assert get_values(ledger, "origin") == {"b": "b", "x": "b", "c": "c", "y": "c", "z": "z"}


def test_added_images_keep_known_numbers_and_inherit_origins():
    ledger = update_ledger(build_table("b", "ay", "x"), update_ledger(build_table("x", "y"), None))
    assert get_values(ledger, "cluster") == {"x": 0, "y": 1, "a": 1, "b": 2}
    assert get_values(ledger, "origin") == {"x": "x", "y": "y", "a": "y", "b": "b"}


def test_merged_cluster_has_smallest_number_and_every_origin():
    ledger = update_ledger(build_table("a", "cb"), update_ledger(build_table(*"abc"), None))
    assert get_values(ledger, "cluster") == {"a": 0, "b": 1, "c": 1}
    assert get_values(ledger, "origin") == {"a": "a", "b": "b", "c": "c"}


def test_divided_cluster_gets_new_number_and_keeps_origin():
    ledger = update_ledger(build_table(*"abc"), update_ledger(build_table("ab", "c"), None))
    assert get_values(ledger, "cluster") == {"a": 0, "b": 2, "c": 1}
    assert get_values(ledger, "origin") == {"a": "a", "b": "a", "c": "c"}


def test_renamed_and_restored_images_are_known():
    ledger = update_ledger(build_table("c"), update_ledger(build_table(*"abc"), None))
    table = build_table("c", "b").replace({"image": {"c": "melanoma/c"}})
    current_rows = update_ledger(table, ledger)[:2]
    assert get_values(current_rows, "cluster") == {"melanoma/c": 2, "b": 1}
    assert get_values(current_rows, "origin") == {"melanoma/c": "c", "b": "b"}
