"""Canonicalization in one pass over a model's expressions.

Each node is visited once, after its operands. A node without variables is evaluated, and a Parameter is a constant. Any
other node has a rule, which returns it as an `AffineExpression` and adds the cones that define it. `assembly.py` then
stacks the cones into a `ConicProgram`. A class without a rule is refused, and that includes a subclass of an atom.

After a Parameter has changed, `update_parameters` applies the rules again to only the nodes that depend on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.affine import AffineExpression
from cvxcases.canonicalization.affine_atoms import (
    COMPLEX_PART_RULES,
    LINEAR_RULES,
    PRODUCT_RULES,
    apply_to_complex_parts,
)
from cvxcases.canonicalization.assembly import Assembly, assemble_linear_data, build_program
from cvxcases.canonicalization.atoms import (
    is_rounded,
    list_operand_nodes,
    reject_approximated_atom,
    sort_nodes,
    walk_nodes,
)
from cvxcases.canonicalization.builder import (
    EXPRESSION_TYPES,
    Bindings,
    ConeBlock,
    CurvatureError,
    Operand,
    ProgramBuilder,
    Rule,
    is_complex,
)
from cvxcases.canonicalization.constraints import CONSTRAINT_TYPES, add_constraint
from cvxcases.canonicalization.curvature import Curvature, compose_curvature, require_convex_constraint
from cvxcases.canonicalization.defined_atoms import DEFINED_RULES
from cvxcases.canonicalization.exponential_atoms import EXPONENTIAL_RULES
from cvxcases.canonicalization.internals import nodes
from cvxcases.canonicalization.numeric import compute_atom_value, compute_constant_value, get_leaf_value
from cvxcases.canonicalization.piecewise_linear_atoms import PIECEWISE_LINEAR_RULES
from cvxcases.canonicalization.power_atoms import POWER_RULES
from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.canonicalization.quadratic_terms import add_quadratic_cone, mask_objective_terms
from cvxcases.canonicalization.transform_atoms import TRANSFORM_RULES
from cvxcases.canonicalization.variables import canonicalize_variable
from cvxcases.core.program import ConicProgram

AFFINE_RULES: dict[type, Rule] = LINEAR_RULES | PRODUCT_RULES | COMPLEX_PART_RULES
RULES = AFFINE_RULES | PIECEWISE_LINEAR_RULES | POWER_RULES | EXPONENTIAL_RULES | DEFINED_RULES | TRANSFORM_RULES
NO_PARAMETERS: frozenset[int] = frozenset()


class ConstraintInfo(NamedTuple):
    """The result for a constraint. `block_index` is its own block in `blocks`."""

    block_index: int
    is_affine: bool
    is_complex: bool


class BuilderPosition(NamedTuple):
    column_count: int
    block_count: int
    quadratic_term_count: int


class ParameterStep(NamedTuple):
    """A node that depends on the Parameters with `parameter_ids`, and what its rule added, from `start` to `end`."""

    node: Any
    parameter_ids: frozenset[int]
    start: BuilderPosition
    end: BuilderPosition


class Canonicalizer(ProgramBuilder):
    """Canonicalizes `roots`, which are expressions and constraints. Every dictionary is keyed by the `id` of a node.

    `bindings` are operands for variables that get no columns of their own, and `column_count` is the first free column.
    """

    def __init__(self, roots: Sequence[Any], bindings: Bindings | None = None, column_count: int = 0) -> None:
        super().__init__()
        self.column_count = column_count
        self.variables: dict[int, cp.Variable] = {}
        self.parameters: dict[int, cp.Parameter] = {}
        self.constants: dict[int, cp.Constant] = {}
        self.has_rounded_exponent = False
        self.uses_signs = False  # whether the curvature of some node may depend on the sign of a constant
        self._results: dict[int, Any] = {id(variable): operand for variable, operand in (bindings or {}).items()}
        self._curvatures: dict[int, Curvature] = {}  # of the nodes that are not affine
        self._has_complex_leaf = any(map(is_complex, self._results.values()))
        self._steps: list[ParameterStep] = []
        self._dependencies: dict[int, frozenset[int]] = {}  # the Parameters of each node that has any
        self._nonaffine_dependencies: dict[int | None, set[int]] = {}  # those in which its rule is not affine
        self._current_id: int | None = None
        self._inner_dependencies = NO_PARAMETERS  # of the current node, from `record_dependencies`
        self._visit_nodes(roots)

    def get_result(self, node: Any) -> Any:
        """Return the operand of a root or a variable, or the `ConstraintInfo` of a constraint."""
        return self._results[id(node)]

    def get_parameter_ids(self, node: Any) -> frozenset[int]:
        return self._dependencies.get(id(node), NO_PARAMETERS)

    @property
    def nonaffine_parameter_ids(self) -> set[int]:
        """The Parameters in which the program's data may not be affine, with the others fixed."""
        return set().union(*self._nonaffine_dependencies.values())

    def convert_objective(self, expression: cp.Expression, sense: float) -> AffineExpression:
        """Return `sense` times the root `expression`, which must then be convex."""
        if self._curvatures.get(id(expression)) is (Curvature.CONCAVE if sense > 0 else Curvature.CONVEX):
            raise CurvatureError(f"The objective {expression} has the wrong curvature.")
        objective = self.convert_to_real(self.get_result(expression))
        return objective if sense > 0 else -objective

    def assemble_copy(self, objective: AffineExpression, is_in_objective: list[bool]) -> tuple[Self, Assembly]:
        """Return a copy with the quadratic terms added, and its linear data. The original can still be updated."""
        completed = copy(self)
        completed.blocks, completed.clipped_matrices = list(self.blocks), dict(self.clipped_matrices)
        completed._nonaffine_dependencies, completed._current_id = dict(self._nonaffine_dependencies), None
        return completed, assemble_linear_data(completed, objective, is_in_objective)

    def build_program(self, objective: AffineExpression) -> tuple[ConicProgram, Array]:
        """Return the program that minimizes `objective`, and its column for each column of the operands."""
        completed, assembly = self.assemble_copy(objective, mask_objective_terms(self))
        return build_program(completed, assembly), assembly.new_columns

    def update_parameters(self, changed_ids: set[int]) -> bool:
        """Apply the rules again to the nodes that depend on the Parameters with `changed_ids`.

        Return False, and leave this object invalid, if a rule adds other columns or cones than it did before.
        """
        blocks, quadratic_terms, column_count = self.blocks, self.quadratic_terms, self.column_count
        for node, parameter_ids, start, end in self._steps:
            if parameter_ids.isdisjoint(changed_ids):
                continue
            self.blocks, self.quadratic_terms, self.column_count = [], [], start.column_count
            self._nonaffine_dependencies.pop(id(node), None)
            previous = self._results[id(node)]
            result = self._apply_rule(node, list_operand_nodes(node))
            self._record_parameter_dependencies(node, list_operand_nodes(node))
            old_blocks = blocks[start.block_count : end.block_count]
            has_same_cones = list(map(_describe_block, old_blocks)) == list(map(_describe_block, self.blocks))
            term_count = end.quadratic_term_count - start.quadratic_term_count
            if not has_same_cones or (self.column_count, len(self.quadratic_terms)) != (end.column_count, term_count):
                return False
            blocks[start.block_count : end.block_count] = self.blocks
            quadratic_terms[start.quadratic_term_count : end.quadratic_term_count] = self.quadratic_terms
            self._results[id(node)] = previous if isinstance(previous, ConstraintInfo) else result
        self.blocks, self.quadratic_terms, self.column_count = blocks, quadratic_terms, column_count
        return True

    # The pass.

    def _visit_nodes(self, roots: Sequence[Any]) -> None:
        results = self._results
        order, kept_ids = sort_nodes(roots, set(results))
        kept_ids.update(map(id, roots))
        for node in order:
            operand_nodes = list_operand_nodes(node)
            start = self.column_count, len(self.blocks), len(self.quadratic_terms)
            results[id(node)] = self._apply_rule(node, operand_nodes)
            if self.parameters and (parameter_ids := self._record_parameter_dependencies(node, operand_nodes)):
                end = BuilderPosition(self.column_count, len(self.blocks), len(self.quadratic_terms))
                self._steps.append(ParameterStep(node, parameter_ids, BuilderPosition(*start), end))
                continue
            for operand_node in operand_nodes:  # memory is then proportional to the program, and not to the model
                if (
                    id(operand_node) not in kept_ids
                    and operand_node.args
                    and type(operand_node) not in CONSTRAINT_TYPES
                ):
                    del results[id(operand_node)]

    def _apply_rule(self, node: Any, operand_nodes: list[Any]) -> Any:
        self._current_id, kind = id(node), type(node)
        if not operand_nodes and kind not in TRANSFORM_RULES:
            return self._canonicalize_leaf(node)
        results = self._results
        operands = [results[id(operand_node)] for operand_node in operand_nodes]
        if kind in CONSTRAINT_TYPES:
            return self._canonicalize_constraint(node, operands)
        if kind is nodes.MatMul or kind is cp.maximum:
            reject_approximated_atom(node)
        for operand in operands:
            if isinstance(operand, EXPRESSION_TYPES):
                return self._canonicalize_atom(node, operand_nodes, operands)
        if kind in TRANSFORM_RULES or not isinstance(node, nodes.Atom):
            return self._canonicalize_atom(node, operand_nodes, operands)
        if kind not in AFFINE_RULES:
            self.record_dependencies([node, *node.parameters()])
            self.has_rounded_exponent |= is_rounded(node)
        elif kind is nodes.Divide:
            self.record_dependencies(node.args[1:])
        return self._compute_data(node, operands)

    def _canonicalize_leaf(self, leaf: Any) -> Operand:
        if isinstance(leaf, cp.Variable):
            self.variables[id(leaf)] = leaf
            result = canonicalize_variable(self, leaf) if leaf.size else np.zeros(leaf.shape)
        elif isinstance(leaf, cp.Parameter):
            self.record_dependencies([leaf], is_affine=True)
            result = self.convert_data(get_leaf_value(leaf))
        else:
            self.constants[id(leaf)] = leaf
            result = self.convert_data(get_leaf_value(leaf))
        self._has_complex_leaf = self._has_complex_leaf or is_complex(result)
        return result

    def _compute_data(self, atom: Any, operands: list[Operand]) -> Operand:
        """Return the operand of an atom without variables."""
        return compute_atom_value(atom, operands)

    def _canonicalize_atom(self, atom: Any, operand_nodes: list[Any], operands: list[Operand]) -> Operand:
        kind = type(atom)
        rule = RULES.get(kind)
        if rule is None:
            reject_approximated_atom(atom)
            raise UnverifiableError(
                f"{kind.__name__} is not among the atoms and constraints that have an exact canonicalization, so "
                "nothing can be proved about it. Write it with CVXPY's own atoms."
            )
        if 0 in atom.shape:
            return np.zeros(atom.shape)
        is_affine_atom = kind in AFFINE_RULES
        if self._curvatures or not is_affine_atom:
            self._record_curvature(atom, operand_nodes, is_affine_atom)
        if self._has_complex_leaf and kind in LINEAR_RULES and any(map(is_complex, operands)):
            return apply_to_complex_parts(rule, self, atom, operands)
        return rule(self, atom, operands)

    def _record_curvature(self, atom: Any, operand_nodes: list[Any], is_affine_atom: bool) -> None:
        arg_curvatures = [self._curvatures.get(id(operand_node)) for operand_node in operand_nodes]
        has_nonaffine_arg = any(arg_curvatures)
        if has_nonaffine_arg or not is_affine_atom:
            self.uses_signs |= (has_nonaffine_arg and type(atom) not in LINEAR_RULES) or type(atom) in TRANSFORM_RULES
            self.has_rounded_exponent |= is_rounded(atom)
            curvature = compose_curvature(atom, arg_curvatures, is_affine_atom)
            if curvature is not None:
                self._curvatures[id(atom)] = curvature

    def _canonicalize_constraint(self, constraint: Any, operands: list[Operand]) -> ConstraintInfo:
        is_affine = True
        if self._curvatures:
            arg_curvatures = [self._curvatures.get(id(arg)) for arg in constraint.args]
            require_convex_constraint(constraint, arg_curvatures)
            is_affine = not any(arg_curvatures)
        add_constraint(self, constraint, operands)
        may_be_complex = self._has_complex_leaf and type(constraint) in (cp.constraints.Equality, cp.Zero, cp.PSD)
        return ConstraintInfo(len(self.blocks) - 1, is_affine, may_be_complex and any(map(is_complex, operands)))

    def _record_parameter_dependencies(self, node: Any, operand_nodes: list[Any]) -> frozenset[int]:
        """Return the ids of the Parameters that the rule of `node` has used, directly or through its operands."""
        parameter_ids, self._inner_dependencies = self._inner_dependencies, NO_PARAMETERS
        if isinstance(node, cp.Variable):  # its bounds are cones, and do not change its operand
            return parameter_ids
        for operand_node in operand_nodes:
            operand_ids = self._dependencies.get(id(operand_node))
            if operand_ids:
                if type(node) in PRODUCT_RULES and (common_ids := parameter_ids & operand_ids):  # it is in both factors
                    self._nonaffine_dependencies.setdefault(id(node), set()).update(common_ids)
                parameter_ids = parameter_ids | operand_ids if parameter_ids else operand_ids
        if parameter_ids:
            self._dependencies[id(node)] = parameter_ids
        return parameter_ids

    # What the rules call.

    def read_value(self, constant: cp.Expression, *, is_affine: bool = False) -> Any:
        is_leaf = not constant.args or (type(constant) in nodes.Wraps and not constant.args[0].args)
        self.record_dependencies([constant], is_affine=is_affine and is_leaf)
        return compute_constant_value(constant)

    def record_dependencies(self, inner_nodes: Iterable[Any], *, is_affine: bool = False) -> None:
        for node in walk_nodes(inner_nodes):
            if isinstance(node, cp.Constant):
                self.constants[id(node)] = node
            elif isinstance(node, cp.Parameter):
                self.parameters[id(node)] = node
                self._inner_dependencies |= {id(node)}
                if not is_affine:
                    self._nonaffine_dependencies.setdefault(self._current_id, set()).add(id(node))

    def canonicalize_separately(
        self, roots: Sequence[Any], bindings: Bindings
    ) -> tuple[list[Operand], list[ConeBlock]]:
        inner = self._create_inner_canonicalizer(roots, bindings)
        root_block_count = len(inner.blocks)
        for term in inner.quadratic_terms:
            add_quadratic_cone(inner, term)
        self.column_count = inner.column_count
        self._merge_diagnostics(inner)
        blocks = inner.blocks[root_block_count:] + inner.blocks[:root_block_count]  # the last root's block stays last
        return [inner.get_result(root) for root in roots], blocks

    def canonicalize_set(
        self, variable: cp.Variable, constraints: Sequence[cp.Constraint]
    ) -> tuple[ConicProgram, AffineExpression]:
        inner = Canonicalizer([variable, *constraints])
        completed, assembly = inner.assemble_copy(AffineExpression.from_shape(()), [False] * len(inner.quadratic_terms))
        self._merge_diagnostics(completed)
        return build_program(completed, assembly), inner.convert_to_real(inner.get_result(variable))

    def _create_inner_canonicalizer(self, roots: Sequence[Any], bindings: Bindings) -> Canonicalizer:
        return Canonicalizer(roots, bindings, self.column_count)

    def _merge_diagnostics(self, inner: Canonicalizer) -> None:
        self.clipped_matrices |= inner.clipped_matrices
        self.has_rounded_exponent |= inner.has_rounded_exponent


def _describe_block(block: ConeBlock) -> tuple[str, list[int]]:
    return block.kind, [part.size for part in block.parts]
