import warnings

import pytest

from ton_pipeline.packed.backends.cuda import graphs
from ton_pipeline.runtime.workers.notices import fallbacks_to


def test_only_the_fast_paths_warnings_reach_the_user():
    told = []
    with pytest.warns(UserWarning) as logged, fallbacks_to(told.append):
        warnings.warn_explicit("It takes a slower way.", UserWarning, graphs.__file__, 1)
        warnings.warn("A library's own.", stacklevel=1)
    assert (told, [str(each.message) for each in logged]) == (["It takes a slower way."], ["A library's own."])
