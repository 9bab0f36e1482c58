"""Every Python example in the README and the manual, as two ranks run it."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.ranks import on_ranks

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name != "serving.md"  # test_kv_cache.py runs its examples, and checks their results
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
@on_ranks(2, backends=["native"])
def test_the_examples_run_in_order(world, page, tmp_path):
    names = {}
    if page == "training.md":
        from tests.tiny_models import save_model

        names["name"] = save_model("granitemoe", tmp_path)  # only rank 0 writes
        dist.barrier()
    for code in EXAMPLES[page]:
        exec(code.replace('dist.init_process_group("gloo")', ""), names)
    assert len(names) > 1
