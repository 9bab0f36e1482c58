"""Balances the experts' load: plans a placement, routes by it, and moves the weights while serving."""

from deep_ep_py.experts.move import Moved
from deep_ep_py.experts.placement import Placement
from deep_ep_py.experts.planner import Plan, rebalance_experts

__all__ = ["Moved", "Placement", "Plan", "rebalance_experts"]
