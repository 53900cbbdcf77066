import copy
import hashlib
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.nn.tables.ngram import HashSettings, hash_ngrams

SAMPLE = Path(__file__).parent / "samples" / "ngram_v1.pt"


def stream(seed, purpose, length):
    return hashlib.shake_256(f"tilewright ngram 1 seed {seed} {purpose}".encode()).digest(length)


def documented_hashes(history, order, seed):
    """The two hashes of docs/formats.md, in Python's integers. `history` is the document up to the token."""
    data, hashes = stream(seed, f"order {order}", 8 * order), []
    for which in (0, 1):
        h = 0
        for back, token in enumerate(history[::-1][:order]):
            word = int.from_bytes(data[8 * back + 4 * which :][:4], "little")
            h ^= (token % (2**31 - 1) + 1) * (word >> 1 | 1)
        h = (h % 2**31 * 0x5BD1E995) ^ (h // 2**31 * 0x27D4EB2F)
        hashes.append(h ^ h >> 31)
    return hashes


def documented_output(table, weight, tokens, starts):
    rows, dim = weight.shape
    pool = stream(table.seed, "signs", table.signs * dim // 8 + 1)
    outputs = []
    for sequence, flags in zip(tokens.tolist(), starts.tolist(), strict=True):
        history = []
        for token, is_start in zip(sequence, flags, strict=True):
            history = [] if token == -1 else [token] if is_start else [*history, token]
            total = weight.new_zeros(dim)
            for order in table.orders if history else ():
                row, sign = documented_hashes(history, order, table.seed)
                bits = range(sign % table.signs * dim, (sign % table.signs + 1) * dim)
                total = total + weight[row % rows] * torch.tensor([1 - 2 * (pool[b // 8] >> b % 8 & 1) for b in bits])
            outputs.append(total)
    return torch.stack(outputs).view(*tokens.shape, dim)


def build(where="cpu", rows=101, dim=10, **options):
    torch.manual_seed(0)
    return tw.nn.NGramEmbedding(rows, dim, **({"signs": 7, "device": where} | options))


def batch(where="cpu"):
    generator = torch.Generator().manual_seed(1)
    tokens, starts = torch.randint(6, (3, 11), generator=generator), torch.rand(3, 11, generator=generator) < 0.25
    tokens[0, :2] = tokens[1, 5] = -1
    return tokens.to(where), starts.to(where)


def test_hash_has_its_published_values(place):
    settings, tokens = HashSettings(0, 8192, (2, 3)), [464, 2068, 7586]
    multipliers = settings.multipliers(place)
    rows, signs = hash_ngrams(torch.tensor([tokens], device=place), None, multipliers, 84_600_000, 8192)
    assert rows[0].tolist() == [[65668012, 6437206], [82514589, 53552052], [59750928, 50643954]]
    assert signs[0].tolist() == [[4842, 5233], [3466, 4636], [6132, 6776]]
    assert settings.sign_pool(8, place)[0].tolist() == [1, 1, -1, 1, 1, -1, 1, 1]


@pytest.mark.parametrize("rows", [1, 2**20, 2**33 + 9])
def test_hash_is_exact_for_huge_tokens_and_tables(place, rows):
    settings = HashSettings(2**63 - 1, 1000, (1, 2, 5))
    tokens = [0, 2**31 - 2, 2**31 - 1, 2**31 - 2, 2**63 - 1, 2**40 + 3, 5]
    found = hash_ngrams(torch.tensor([tokens], device=place), None, settings.multipliers(place), rows, 1000)
    for at in range(len(tokens)):
        for column, order in enumerate(settings.orders):
            row, sign = documented_hashes(tokens[: at + 1], order, settings.seed)
            assert [int(each[0, at, column]) for each in found] == [row % rows, sign % 1000]


@pytest.mark.parametrize("stride", [1, 4096])
def test_hash_collides_as_rarely_as_chance_in_a_power_of_two_table(stride):
    pairs = stride * torch.cartesian_prod(torch.arange(256), torch.arange(256))
    rows, signs = hash_ngrams(pairs, None, HashSettings(0, 8192, (2,)).multipliers("cpu"), 2**16, 8192)
    assert len(rows[:, 1].unique()) / 2**16 == pytest.approx(1 - 1 / torch.e, abs=0.01)
    # Chance gives 4 pairs that share both.
    assert len((rows * 8192 + signs)[:, 1].unique()) > 2**16 - 16


@pytest.mark.parametrize("orders", [(2, 3), (1,), (4, 13)])
def test_output_and_gradient_follow_the_documented_formula(where, orders):
    table, (tokens, starts) = build(where, orders=orders, seed=3), batch(where)
    weight = table.weight.detach().cpu().double().requires_grad_()
    expected, grad = documented_output(table, weight, tokens, starts), torch.randn(3, 11, 10)
    expected.backward(grad.double())
    grad[tokens.cpu() == -1] = torch.nan
    output = table(tokens.int().T.contiguous().T, starts)
    output.backward(grad.to(where))
    torch.testing.assert_close(output.cpu(), expected.float())
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.to_dense().cpu(), weight.grad.float())


def test_packed_or_padded_documents_give_what_they_give_alone():
    table = build(orders=(2, 4))
    documents = [torch.tensor([each]) for each in ([3, 1, 4, 1, 5], [9], [2, 6], [5, 3, 5])]
    alone, packed = torch.cat([table(each) for each in documents], 1), torch.cat(documents, 1)
    starts = torch.zeros_like(packed, dtype=torch.bool)
    starts[0, [5, 6, 8]] = True
    assert torch.equal(table(packed, starts), alone)
    assert not torch.equal(table(packed)[0, 5], alone[0, 5])
    assert torch.equal(table(torch.tensor([[7, -1, 2, 6]]))[0, 2:], alone[0, 6:8])
    assert torch.equal(table(packed.expand(2, -1))[1], table(packed)[0])
    assert not torch.equal(table(torch.tensor([[0, 9]]))[0, 1], alone[0, 5])


def test_16_bit_orders_are_summed_in_float32_also_under_autocast(place):
    table, (tokens, starts) = build(place, orders=(1, 2, 3, 4), dtype=torch.bfloat16), batch(place)
    with torch.autocast(place, torch.bfloat16):
        output = table(tokens, starts)
    assert output.dtype == torch.bfloat16
    assert torch.equal(output.cpu(), documented_output(table, table.weight.cpu().float(), tokens, starts).bfloat16())


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_batch(where, shape):
    table = build(where)
    output = table(torch.zeros(shape, dtype=torch.int64, device=where))
    output.sum().backward()
    assert output.shape == (*shape, 10)
    assert table.weight.grad._nnz() == 0


def test_negative_token_raises(where):
    table = build(where)
    with pytest.raises(IndexError):
        tw.to_numpy(table(torch.tensor([[1, -100, 2]], device=where)))


def test_bad_arguments_are_refused_by_name():
    for error, options in [
        (ValueError, {"rows": 0}), (ValueError, {"dim": 0}), (ValueError, {"signs": 0}), (ValueError, {"seed": -1}),
        (ValueError, {"seed": 2**63}), (ValueError, {"orders": ()}), (ValueError, {"orders": (2, 2)}),
        (ValueError, {"orders": (0,)}), (TypeError, {"orders": 2}), (TypeError, {"dtype": torch.int32}),
        (TypeError, {"group": "world"}),
    ]:  # fmt: skip
        with pytest.raises(error, match=f"NGramEmbedding: .*{next(iter(options))}"):
            build(**options)
    table, (tokens, starts) = build(), batch()
    for error, message, arguments in [
        (TypeError, "tokens must be int32", (tokens.float(),)),
        (ValueError, r"tokens must have shape \(batch, length\)", (tokens[0],)),
        (TypeError, "document_starts must be bool", (tokens, starts.long())),
        (ValueError, "document_starts must have shape", (tokens, starts[:1])),
    ]:
        with pytest.raises(error, match=message):
            table(*arguments)


def test_compiles_whole(place):
    table, (tokens, starts) = build(place), batch(place)
    layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())

    def step(tokens, starts):
        # A slice builds a module, and so runs the hook that tw.nn installs for DDP.
        return layers[:1](table(tokens, starts))

    results = []
    for call in (step, torch.compile(step, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")):
        table.zero_grad()
        output = call(tokens, starts)
        output.sum().backward()
        results.append((output, table.weight.grad.to_dense()))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_captured_training_step_follows_new_tokens():
    tokens, starts = batch("cuda")
    tables = [build("cuda") for _ in range(2)]
    optimizers = [tw.optim.RowwiseAdam([table], lr=0.1) for table in tables]

    def step(which):
        optimizers[which].zero_grad()
        tables[which](tokens, starts).square().sum().backward()
        optimizers[which].step()
        return tables[which].weight.detach()

    replay = tw.record(lambda _: step(0), tokens)
    step(1)
    for shift in (1, 2):
        tokens.copy_(tokens.roll(shift))
        assert torch.equal(replay(), step(1))


def test_hash_survives_the_meta_device_a_copy_and_a_cast():
    table, (tokens, starts) = build(), batch()
    with torch.device("meta"):
        emptied, assigned = (tw.nn.NGramEmbedding(101, 10, signs=7) for _ in range(2))
    torch.manual_seed(0)
    emptied.to_empty(device="cpu").reset_parameters()
    assigned.load_state_dict(table.state_dict(), assign=True)
    for other in (emptied, assigned, copy.deepcopy(table).double().float()):
        assert torch.equal(other(tokens, starts), table(tokens, starts))
        torch.testing.assert_close(other.state_dict(), table.state_dict())


def test_opens_the_sample_of_version_1():
    sample = torch.load(SAMPLE, weights_only=True)
    table = tw.nn.NGramEmbedding(13, 4, orders=(3, 2), signs=5, seed=7)
    table.load_state_dict(sample["state_dict"])
    assert torch.equal(table(sample["tokens"], sample["document_starts"]), sample["output"])


@pytest.mark.parametrize("strict", [True, False])
def test_another_shape_or_hash_is_refused_and_changes_nothing(strict):
    table = build()
    torch.nn.init.zeros_(table.weight)
    weight = {"weight": torch.ones(101, 10)}
    for saved, message in [
        (build(rows=100).state_dict(), r"shape \(100, 10\) in the checkpoint and \(101, 10\) here"),
        (build(seed=1).state_dict(), "seed is 1 in the checkpoint and 0 here"),
        (build(signs=8).state_dict(), "signs is 8"),
        (build(orders=(2, 3, 4)).state_dict(), r"orders is \(2, 3, 4\)"),
        (weight | {"hash_v2": torch.tensor([2, 0])}, "hash version 2"),
        (weight | {table.hash.key: torch.ones(5)}, "damaged"),
        (weight, "no hash settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.load_state_dict(saved, strict=strict)
        assert not table.weight.any()
