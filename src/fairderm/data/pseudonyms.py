"""Replace patient and lesion ids by keyed hashes."""

import hmac
import re

import pandas as pd

from fairderm.data.values import normalize_codes

PSEUDONYM_PREFIX = "anon-"
PSEUDONYM_DIGITS = 20
PSEUDONYM_PATTERN = re.compile(rf"{PSEUDONYM_PREFIX}[0-9a-f]{{{PSEUDONYM_DIGITS}}}")


def pseudonymize_ids(ids: pd.Series, key: str) -> pd.Series:
    """Replace each id by its HMAC. Ids that differ in case, whitespace or 1 versus 1.0 are equal.

    Args:
        ids: Patient or lesion ids of any type. A value that already is a pseudonym is kept.
        key: The key of the hash: a study's `data.pseudonym_key`.

    Returns:
        Text of the object dtype, indexed like `ids`. A missing id is None.
    """

    def compute_pseudonym(code: str) -> str:
        if PSEUDONYM_PATTERN.fullmatch(code):
            return code
        digest = hmac.digest(key.encode(), code.encode(), "sha256").hex()
        return PSEUDONYM_PREFIX + digest[:PSEUDONYM_DIGITS]

    pseudonyms = [
        compute_pseudonym(code.casefold()) if isinstance(code, str) else None
        for code in normalize_codes(ids)
    ]
    return pd.Series(pseudonyms, index=ids.index, name=ids.name, dtype=object)
