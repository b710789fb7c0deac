import pandas as pd

from fairderm.data.pseudonyms import pseudonymize_ids

IDS = pd.Series(["MRN 7", " mrn  7", "12", 12.0, "012", None, "unknown"], index=list("abcdefg"))


def test_equal_ids_have_equal_pseudonyms_and_missing_ids_none():
    pseudonyms = pseudonymize_ids(IDS, "key")
    assert pd.factorize(pseudonyms)[0].tolist() == [0, 0, 1, 1, 2, -1, -1]
    assert pseudonyms.index.equals(IDS.index)


def test_pseudonym_depends_only_on_id_and_key():
    pseudonyms = pseudonymize_ids(IDS, "key")
    assert pseudonymize_ids(IDS[1:2], "key")["b"] == pseudonyms["b"]
    assert not set(pseudonyms.dropna()) & set(pseudonymize_ids(IDS, "other key"))


def test_pseudonyms_are_kept():
    pseudonyms = pseudonymize_ids(IDS, "key")
    assert pseudonymize_ids(pseudonyms, "other key").equals(pseudonyms)
