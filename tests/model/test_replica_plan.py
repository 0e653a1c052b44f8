"""The plan of replicas: which experts are copied where, and where each sender's tokens go."""

import random

import numpy as np
import pytest

from megatron.core._parallel.replica_plan import POSITIONS, Plan, choose_copies


def zipf(experts, seed, exponent=1.0):
    loads = [int(1e6 / place**exponent) for place in range(1, experts + 1)]
    random.Random(seed).shuffle(loads)
    return loads


def planned(loads, ranks, slots, price=0):
    return Plan(loads, ranks, slots, choose_copies(loads, ranks, slots, price))


def traffic(plan, nodes):
    """Play the tables, with equal senders: tokens by [sender, receiver]."""
    width, tokens = plan.local + plan.slots, np.zeros((plan.ranks, plan.ranks))
    each = np.repeat(plan.loads, POSITIONS) / POSITIONS / plan.ranks
    for sender in range(plan.ranks):
        receivers = plan.destinations(sender, nodes)[:-1].flatten() // width
        tokens[sender] = np.bincount(receivers, each, plan.ranks)
    return tokens


@pytest.mark.parametrize("seed", range(40))
def test_every_token_reaches_its_experts_weights_and_the_busiest_rank_has_less(seed):
    lottery = random.Random(seed)
    ranks, local, slots = lottery.randint(2, 9), lottery.randint(1, 5), lottery.randint(1, 3)
    loads = [int(1000 * lottery.paretovariate(1)) * (lottery.random() < 0.8) for _ in range(ranks * local)]
    nodes = sorted(rank * lottery.randint(1, 3) // ranks for rank in range(ranks))
    plan = planned(loads, ranks, slots)
    held = []  # Play the all-to-all that copies the weights, with the experts' numbers for weights.
    for holder in range(ranks):
        arrived = []
        for owner in range(ranks):
            experts, counts = plan.lent_by(owner)
            assert counts[holder] == plan.borrowed_by(holder)[owner] and not counts[owner]
            arrived += [owner * local + own for own in experts[sum(counts[:holder]) :][: counts[holder]]]
        assert len(arrived) <= slots
        held += [*range(holder * local, (holder + 1) * local), *arrived, *[-2] * (slots - len(arrived))]
    for sender in range(ranks):
        table = plan.destinations(sender, nodes)
        assert (np.array(held)[table[:-1]] == np.arange(len(loads))[:, None]).all()
        assert (table[-1] == -1).all()
    before = np.reshape(loads, (ranks, -1)).sum(1).max()
    assert traffic(plan, nodes).sum(0).max() < before or not plan.copies


@pytest.mark.parametrize(("experts", "ranks", "slots"), [(8, 8, 1), (16, 8, 1), (128, 16, 2), (256, 64, 2)])
def test_a_few_slots_level_a_language_s_skew(experts, ranks, slots):
    for seed in range(2):
        loads = zipf(experts, seed)
        served = traffic(planned(loads, ranks, slots), [rank // 4 for rank in range(ranks)]).sum(0)
        assert np.reshape(loads, (ranks, -1)).sum(1).max() > 2 * served.mean()
        assert served.max() <= 1.1 * served.mean()


def test_nothing_is_copied_for_even_routing_nor_where_it_would_not_pay():
    chance = np.random.default_rng(0).multinomial(100_000, [1 / 64] * 64).tolist()
    assert not choose_copies(chance, 8, 2, price=0) and not choose_copies([0] * 8, 4, 2, price=0)
    assert choose_copies([300, 0, 50, 50], 2, 1, price=99) == [(1, 0, 100)]
    assert not choose_copies([300, 0, 50, 50], 2, 1, price=100)
    assert len(choose_copies([100, 60, 60, 60, 0, 0, 0, 0], 2, 4, price=39)) == 2
    assert len(choose_copies([100, 60, 60, 60, 0, 0, 0, 0], 2, 4, price=41)) == 1


def test_a_token_stays_on_its_node_if_a_copy_there_has_room():
    everywhere = planned([8000, 0, 0, 0], 4, 1)
    tokens = traffic(everywhere, [0, 0, 1, 1])
    assert not tokens[:2, 2:].any() and not tokens[2:, :2].any() and (tokens.sum(0) == 2000).all()
    assert (traffic(everywhere, [0, 0, 0, 0]) == 500).all()
    # Expert 0 keeps a third, so only what its node has beyond that goes to the copies on the other.
    table = planned([3000, 1000, 0, 0], 4, 1).destinations(2, [0, 0, 1, 1])
    assert set(table[0] // 2) == {2, 3}


def test_a_short_micro_batch_is_shared_out_in_the_same_parts():
    plan = planned([3000, 1000], 2, 1)
    for sender in range(2):
        assert abs((plan.destinations(sender, [0, 0])[0, :24] != 0).sum() - 8) <= 1
