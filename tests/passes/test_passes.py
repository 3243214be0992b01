"""Each pass, text in and text out."""

import random
import textwrap

import pytest
import torch

import shardwright  # noqa: F401

ops = torch.ops.shardwright
# Text needs no process groups. This process is the first rank of one mesh and the second of another.
FIRST = ops.define_mesh(["a"], [2], [0], ["none"], [0, 1], "cpu")
SECOND = ops.define_mesh(["b"], [2], [1], ["none"], [0, 1], "cpu")
ON_FIRST, ON_SECOND = f'"{FIRST}", "a"', f'"{SECOND}", "b"'


def after(name, text):
    return ops.run_passes(textwrap.dedent(text).replace("@", ON_FIRST), [name] if name else [])[0]


def check(name, before, expected):
    assert after(name, before) == after(None, expected)
    assert after(name, before) != after(None, before)


def unchanged(name, text):
    assert after(name, text) == after(None, text)


LAYER = """
    input %x: float32[4,8] varies("a")
    input %w: float32[6,8] varies("a")
    input %b: float32[6]
"""
PRODUCT = f"""{LAYER}
    %t: float32[8,6] strides[1,8] = aten::t(%w)
    %p: float32[4,6] = aten::mm(%x, %t)
"""
ROW_PARALLEL = f"""{PRODUCT}
    %s: float32[4,6] = shardwright::all_reduce(%p, @)
    %y: float32[4,6] = aten::add.Tensor(%s, %b)
    return %y
"""


@pytest.mark.parametrize(("place", "bias"), [(ON_FIRST, ", %b"), (ON_SECOND, "")])
def test_only_the_first_rank_adds_the_promoted_bias(place, bias):
    expected = f"""{LAYER}
    %p: float32[4,6] = shardwright::fused_linear(%x, %w{bias})
    %s: float32[4,6] = shardwright::all_reduce(%p, {place})
    return %s
    """
    check("promote_linear", ROW_PARALLEL.replace("@", place), expected)


def test_promotion_follows_data_through_reshapes_casts_and_a_scatter():
    inputs = """
    input %x: bfloat16[4,8]
    input %w: bfloat16[8,6]
    input %b: float32[6]
    """
    middle = """
    %other: bfloat16[4,8] = aten::relu(%x)
    %v: bfloat16[2,2,6] = aten::view(%p, [2, 2, 6])
    %s: bfloat16[2,1,6] = shardwright::reduce_scatter(%v, @, 1)
    """
    before = f"""{inputs}
    %p: bfloat16[4,6] = aten::mm(%x, %w){middle}
    %y: float32[2,1,6] = aten::add.Tensor(%b, %s)
    return %y, %other
    """
    expected = f"""{inputs}
    %t: bfloat16[6,8] strides[1,6] = aten::t(%w)
    %c: bfloat16[6] = aten::_to_copy(%b, bfloat16)
    %p: bfloat16[4,6] = shardwright::fused_linear(%x, %t, %c){middle}
    %y: float32[2,1,6] = aten::_to_copy(%s, float32)
    return %y, %other
    """
    check("promote_linear", before, expected)


BATCH_INPUTS = """
    input %x: float32[3,6,8] strides[8,24,1]
    input %w: float32[8,6]
    input %b: float32[6]
    %e: float32[3,8,6] strides[0,6,1] = aten::expand(%w, [3, 8, 6])
"""
BATCH_SUM = """
    %s: float32[3,6,6] = shardwright::all_reduce(%p, @)
    %u: float32[3,6,1,6] = aten::view(%s, [3, 6, 1, 6])
    %m: float32[3,6,6,1] = aten::permute(%u, [0, 1, 3, 2])
    %v: float32[3,6,6] = aten::view(%m, [3, 6, 6])
"""
BATCHED = f"""{BATCH_INPUTS}
    %p: float32[3,6,6] = aten::bmm(%x, %e){BATCH_SUM}
    %y: float32[3,6,6] = aten::add.Tensor(%v, %b)
    return %y
"""


def test_promotion_flattens_a_batch_that_shares_its_weight():
    expected = f"""{BATCH_INPUTS}
    %c: float32[3,6,8] = aten::clone(%x, 0)
    %rows: float32[18,8] = aten::view(%c, [18, 8])
    %one: float32[8,6] = aten::select.int(%e, 0, 0)
    %t: float32[6,8] strides[1,6] = aten::t(%one)
    %l: float32[18,6] = shardwright::fused_linear(%rows, %t, %b)
    %p: float32[3,6,6] = aten::view(%l, [3, 6, 6]){BATCH_SUM}
    return %v
    """
    check("promote_linear", BATCHED, expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" strides[0,6,1] = aten::expand(%w, [3, 8, 6])", " = aten::repeat(%w, [3, 1, 1])"),
        ("[0, 1, 3, 2]", "[0, 3, 1, 2]"),
    ],
    ids=["a weight for each", "rows become columns"],
)
def test_promotion_leaves_other_batches_alone(old, new):
    assert old in BATCHED
    unchanged("promote_linear", BATCHED.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return %y", "return %y, %s"),
        ("return %y", "return %y, %p"),
        ("%b: float32[6]", "%b: float32[4,6]"),
        ("%b: float32[6]", "%b: float32[1]"),
        ("%b: float32[6]", '%b: float32[6] varies("a")'),
        ("%b: float32[6]", "%b: float64[6] exact"),
        ("(%s, %b)", "(%s, %b, 2)"),
        ("add.Tensor", "mul.Tensor"),
        ("    %y:", "    aten::relu_(%b)\n    %y:"),
        ("    %y:", "    aten::relu_(%s)\n    %y:"),
        ("all_reduce(%p, @)", "reduce_scatter(%p, @, 1)"),
        ("all_reduce(%p, @)", "all_gather(%p, @)"),
    ],
)
def test_promotion_leaves_other_graphs_alone(old, new):
    assert old in ROW_PARALLEL
    unchanged("promote_linear", ROW_PARALLEL.replace(old, new))


def test_simplify_drops_the_zeros_that_stand_for_another_ranks_addend():
    before = f"""{LAYER}
    %t: float32[8,6] strides[1,8] = aten::t(%w)
    %z: float32[6] = aten::zeros_like(%b)
    %q: float32[4,6] = aten::addmm(%z, %x, %t)
    %p: float32[4,6] = aten::add.Tensor(%z, %q)
    return %p
    """
    check("simplify", before, PRODUCT + "return %p")


def test_simplify_keeps_copies_that_someone_could_notice():
    unchanged("simplify", "input %x: float32[4]\n%y: float32[4] = aten::clone(%x)\nreturn %y")
    written = """
    input %x: float32[4]
    %a: float32[4] = aten::exp(%x)
    %b: float32[4] = aten::clone(%a)
    aten::relu_(%a)
    %y: float32[4] = aten::mul.Tensor(%a, %b)
    return %y
    """
    unchanged("simplify", written)
    saved = """
    input %x: float32[4]
    %a: float32[4] = aten::exp(%x)
    %y: float32[4] = aten::sin(%x)
    return %y
    cotangent %g: float32[4]
    %b: float32[4] = aten::clone(%a)
    aten::mul_.Tensor(%b, %g)
    gradients %b
    """
    unchanged("simplify", saved)


TWO_GATHERS = """
    input %x: float32[2]
    %a: float32[4] = shardwright::all_gather(%x, @)
    %b: float32[4] = shardwright::all_gather(%x, @)
    %y: float32[4] = aten::mul.Tensor(%a, %b)
    return %y
"""


def test_a_repeated_collective_is_dropped_unless_something_was_written():
    once = TWO_GATHERS.replace("    %b: float32[4] = shardwright::all_gather(%x, @)\n", "")
    check("drop_repeats", TWO_GATHERS, once.replace("%b", "%a"))
    check("drop_repeats", TWO_GATHERS.replace("%a, %b", "%a, %a"), once.replace("%b", "%a"))
    unchanged("drop_repeats", TWO_GATHERS.replace("    %b:", "    aten::relu_(%x)\n    %b:"))
    unchanged("drop_repeats", TWO_GATHERS.replace("    %y:", "    aten::relu_(%a)\n    %y:"))


TWO_MASKS = """
    input %x: float32[8]
    input %seen: bool[8]
    %zero: float32[] = aten::scalar_tensor(0.0)
    %a: float32[8] = aten::where.self(%seen, %zero, %x)
    %nought: float32[] = aten::scalar_tensor(0.0)
    %b: float32[8] = aten::where.self(%seen, %nought, %x)
    %y: float32[8] = aten::mul.Tensor(%a, %b)
    return %y
"""


def test_a_small_result_is_computed_once():
    once = "\n".join(line for line in TWO_MASKS.splitlines() if "%nought" not in line)
    check("share_results", TWO_MASKS, once.replace("%b", "%a"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("%nought: float32[] = aten::scalar_tensor(0.0)", "%nought: float32[] = aten::scalar_tensor(-0.0)"),
        ("aten::scalar_tensor(0.0)", "aten::rand([])"),
        ("    %b:", "    aten::relu_(%x)\n    %b:"),
        ("    %y:", "    aten::relu_(%a)\n    %y:"),
        ("    %y:", "    aten::relu_(%b)\n    %y:"),
        ("return %y", "return %y, %a"),
        ("[8]", "[300000]"),
    ],
)
def test_a_result_is_not_shared_if_that_could_show(old, new):
    assert after("share_results", TWO_MASKS.replace(old, new)).count("aten::where") == 2


def test_a_sum_of_which_each_rank_takes_its_chunk_becomes_a_reduce_scatter():
    before = """
    input %x: float32[6,5]
    %s: float32[6,5] = shardwright::all_reduce(%x, @)
    %v: float32[2,3,5] = aten::view(%s, [2, 3, 5])
    %c: float32[2,2,5] strides[15,5,1] = aten::slice.Tensor(%v, 1, 0, 2)
    %y: float32[2,2,5] = aten::relu(%c)
    return %y
    """
    expected = """
    input %x: float32[6,5]
    %v: float32[2,3,5] = aten::view(%x, [2, 3, 5])
    %c: float32[2,2,5] = shardwright::reduce_scatter(%v, @, 1)
    %y: float32[2,2,5] = aten::relu(%c)
    return %y
    """
    check("scatter_sums", before, expected)
    unchanged("scatter_sums", before.replace("1, 0, 2)", "1, 1, 3)"))
    unchanged("scatter_sums", before.replace("return %y", "return %y, %s"))


def test_small_sums_travel_together_unless_one_needs_another():
    inputs = "input %x: float32[4]\ninput %z: float32[4]\n"
    before = f"""{inputs}
    %a: float32[4] = shardwright::all_reduce(%x, @)
    %r: float32[4] = aten::relu(%a)
    %b: float32[4] = shardwright::all_reduce(%z, @)
    return %r, %b
    """
    expected = f"""{inputs}
    %a: float32[4], %b: float32[4] = shardwright::all_reduce_many([%x, %z], @)
    %r: float32[4] = aten::relu(%a)
    return %r, %b
    """
    check("merge_sums", before, expected)
    unchanged("merge_sums", before.replace("all_reduce(%z", "all_reduce(%r"))
    unchanged("merge_sums", before.replace("(%z, @", f"(%z, {ON_SECOND}"))
    unchanged("merge_sums", before.replace("[4]", "[1000000]"))


def test_a_collective_starts_early_and_is_waited_for_late():
    before = """
    input %x: float32[4]
    %p: float32[4] = aten::exp(%x)
    %q: float32[4] = aten::sin(%x)
    %s: float32[4] = shardwright::all_reduce(%p, @)
    %r: float32[4] = aten::cos(%q)
    %y: float32[4] = aten::mul.Tensor(%r, %s)
    return %y
    """
    expected = """
    input %x: float32[4]
    %p: float32[4] = aten::exp(%x)
    %s: float32[4] = start shardwright::all_reduce(%p, @)
    %q: float32[4] = aten::sin(%x)
    %r: float32[4] = aten::cos(%q)
    shardwright::wait([%s])
    %y: float32[4] = aten::mul.Tensor(%r, %s)
    return %y
    """
    check("overlap", before, expected)
    unchanged(
        "overlap", before.replace("    %y:", "    aten::relu_(%p)\n    %y:").replace("%r, %s", "%p, %s")
    )
    unchanged("overlap", ROW_PARALLEL)


SIBLINGS = """
    input %x: float32[4,8]
    input %q: float32[6,8]
    input %k: float32[2,8]
    %t: float32[8,6] strides[1,8] = aten::t(%q)
    %a: float32[4,6] = aten::mm(%x, %t)
    %b: float32[4,2] = shardwright::fused_linear(%x, %k)
    return %a, %b
"""


def test_products_of_one_input_become_one():
    expected = (
        SIBLINGS.split("    %t:")[0]
        + """
    %w: float32[8,8] = shardwright::stacked([%q, %k])
    %p: float32[4,8] = shardwright::fused_linear(%x, %w)
    %a: float32[4,6], %b: float32[4,2] = aten::split_with_sizes_copy(%p, [6, 2], 1)
    return %a, %b
    """
    )
    check("merge_products", SIBLINGS, expected)
    for written in ("%x", "%k"):
        unchanged("merge_products", SIBLINGS.replace("    %b:", f"    aten::relu_({written})\n    %b:"))
    unchanged("merge_products", SIBLINGS.replace("%k)", '%k, None, "relu")'))
    unchanged("merge_products", SIBLINGS.replace("%k: float32[2,8]", "%k: float32[2,8] strides[1,2]"))


def test_a_product_before_a_large_sum_is_cut_by_columns():
    inputs = "input %x: float32[1024,8]\ninput %w: float32[512,8]\n"
    before = f"""{inputs}
    %p: float32[1024,512] = shardwright::fused_linear(%x, %w)
    %s: float32[512,512] = shardwright::reduce_scatter(%p, @)
    return %s
    """
    chunks = "".join(
        f"""
    %w{c}: float32[256,8] = aten::slice.Tensor(%w, 0, {256 * c}, {256 * c + 256})
    %p{c}: float32[1024,256] = shardwright::fused_linear(%x, %w{c})
    %s{c}: float32[512,256] = shardwright::reduce_scatter(%p{c}, @)"""
        for c in range(2)
    )
    expected = f"""{inputs}{chunks}
    %c: float32[512,512] = aten::cat([%s0, %s1], 1)
    %s: float32[512,512] = aten::view(%c, [512, 512])
    return %s
    """
    check("chunk_products", before, expected)
    unchanged("chunk_products", before.replace("float32", "bfloat16"))
    unchanged("chunk_products", before.replace("(%p, @)", "(%p, @, 1)"))
    unchanged("chunk_products", before.replace("return %s", "return %s, %p"))
    unchanged("chunk_products", before.replace("    %s:", "    aten::relu_(%w)\n    %s:"))


def test_a_product_after_a_large_gather_is_cut_by_rows():
    inputs = "input %x: float32[512,512]\ninput %w: float32[8,512]\n"
    before = f"""{inputs}
    %g: float32[1024,512] = shardwright::all_gather(%x, @)
    %p: float32[1024,8] = shardwright::fused_linear(%g, %w)
    return %p
    """
    expected = f"""{inputs}
    %x0: float32[256,512] = aten::slice.Tensor(%x, 0, 0, 256)
    %x1: float32[256,512] = aten::slice.Tensor(%x, 0, 256, 512)
    %g0: float32[512,512] = shardwright::all_gather(%x0, @, 0, [], 512)
    %p0: float32[512,8] = shardwright::fused_linear(%g0, %w)
    %g1: float32[512,512] = shardwright::all_gather(%x1, @, 0, [], 512)
    %p1: float32[512,8] = shardwright::fused_linear(%g1, %w)
    %v0: float32[2,2048] = aten::view(%p0, [2, 2048])
    %v1: float32[2,2048] = aten::view(%p1, [2, 2048])
    %c: float32[2,4096] = aten::cat([%v0, %v1], 1)
    %p: float32[1024,8] = aten::view(%c, [1024, 8])
    return %p
    """
    check("chunk_products", before, expected)
    unchanged("chunk_products", before.replace("(%x, @)", "(%x, @, 0, [1, 1])"))
    unchanged("chunk_products", before.replace("    %p:", "    aten::relu_(%g)\n    %p:"))


def test_an_activation_joins_its_product_but_the_erf_gelu_does_not():
    before = PRODUCT.replace("mm(", "addmm(%b, ") + '%y: float32[4,6] = aten::gelu(%p, "tanh")\nreturn %y'
    expected = f"""{LAYER}
    %f: float32[4,6] = shardwright::fused_linear(%x, %w, %b, "gelu_tanh")
    %y: float32[4,6] = aten::view(%f, [4, 6])
    return %y
    """
    check("fuse_epilogue", before, expected)
    unchanged("fuse_epilogue", before.replace(', "tanh"', ""))
    unchanged("fuse_epilogue", before.replace('gelu(%p, "tanh")', "relu(%p)") + ", %p")


MLP = """
    input %x: float32[4,8]
    input %up: float32[16,8]
    input %bias: float32[16]
    input %down: float32[8,16]
    %u: float32[8,16] strides[1,8] = aten::t(%up)
    %h: float32[4,16] = aten::addmm(%bias, %x, %u)
    %a: float32[4,16] = aten::relu(%h)
    %d: float32[16,8] strides[1,16] = aten::t(%down)
    %y: float32[4,8] = aten::mm(%a, %d)
    return %y
"""


@pytest.mark.parametrize("given", [["R", "S0", "", ""], ["R", "", "S0", ""], ["R", "", "", "S1"]])
def test_one_mark_lays_out_a_whole_mlp(given):
    assert ops.propagate(MLP, FIRST, given)[0][:4] == ["R", "S0", "S0", "S1"]


def test_propagation_keeps_given_layouts_and_moves_the_smaller_tensor():
    assert ops.propagate(MLP, FIRST, ["R", "S0", "", "R"])[0][:4] == ["R", "S0", "S0", "R"]
    assert ops.propagate(MLP, FIRST, ["S0", "", "", ""])[0] == ["S0", "R", "R", "R", "S0"]
    for rows, columns, wanted in [(64, 4, "S0"), (4, 64, "S1")]:
        product = f"""
        input %x: float32[{rows},8]
        input %w: float32[8,{columns}]
        %y: float32[{rows},{columns}] = aten::mm(%x, %w)
        return %y
        """
        assert ops.propagate(product, FIRST, ["S0", "S1"])[0][-1] == wanted


@pytest.mark.parametrize("kernel", [1, 3, 8])
def test_convolution_keeps_its_batch_split_and_roll_any(kernel):
    side = 9 - kernel
    text = f"""
    input %x: float32[4,2,8,8]
    input %w: float32[6,2,{kernel},{kernel}]
    %r: float32[4,2,8,8] = aten::roll(%x, [1, 1], [0, 2])
    %y: float32[4,6,{side},{side}] = aten::convolution(%r, %w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    return %r, %y
    """
    assert ops.propagate(text, FIRST, ["S0", ""])[0] == ["S0", "R", "S0", "S0"]
    assert ops.propagate(text, FIRST, ["S2", ""])[0][2] == "S2"


@pytest.mark.parametrize(("dim", "wanted"), [(0, "R"), (1, "S0")])
def test_a_split_does_not_propagate_along_a_flipped_dim(dim, wanted):
    text = f"""
    input %x: float32[4,8]
    input %w: float32[4,8]
    %f: float32[4,8] = aten::flip(%x, [{dim}])
    %y: float32[4,8] = aten::mul.Tensor(%f, %w)
    return %y
    """
    assert ops.propagate(text, FIRST, ["S0", ""])[0][1] == wanted


def test_text_reads_alike_with_a_bom_crlf_comments_and_capitals():
    clean = after(None, ROW_PARALLEL)
    assert after(None, clean) == clean
    typed = clean.replace("input", "INPUT").replace("float32", "Float32").replace("\n", "  # note\r\n")
    assert ops.run_passes("\ufeff" + typed, [])[0] == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with 'return'"),
        ("return %x", "line 1 .* defined above"),
        ("input %x: float33[4]\nreturn", "a dtype"),
        ("input %x: float32[4]\naten::nothing(%x)\nreturn", "no operator aten::nothing"),
        ("input %x: float32[4]\naten::mm(%x)\nreturn", "lacks its argument 'mat2'"),
        ("input %x: float32[4]\naten::view(%x, " + "[" * 100_000, "line 2"),
        (
            "input %x: float32[4]\n%y: float32[4] = start shardwright::all_reduce(%x, @)\nreturn %y",
            "waited for",
        ),
    ],
    ids=range(7),
)
def test_bad_text_is_refused(text, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        after(None, text)


def test_damaged_text_is_read_or_refused():
    generator, clean, refused = random.Random(0), after(None, MLP), 0
    for _ in range(300):
        at = generator.randrange(len(clean))
        damaged = clean[:at] + generator.choice('%[](),"_ 9\n') + clean[at + generator.randrange(3) :]
        try:
            text = ops.run_passes(damaged, [])[0]
            assert after(None, text) == text
        except (ValueError, RuntimeError) as error:
            assert "[shardwright]" in str(error)
            refused += 1
    assert refused > 100


def test_a_number_in_place_of_a_tensor_is_left_alone():
    text = MLP.replace("addmm(%bias,", "addmm(8,")
    assert "aten::addmm(8," in ops.run_passes(text, [name for name, *_ in ops.passes()])[0]
