"""Reconciled polynomial networks: layers whose features and weights are factorized tensors."""

from tnlib.rpn.expansions.base import Structure, Expansion, TaylorExpansion, ExtendedExpansion, NestedExpansion
from tnlib.rpn.expansions.basic import IdentityExpansion, ReciprocalExpansion, LinearExpansion, FourierExpansion, TrigonometricExpansion, HyperbolicExpansion, ArcTrigonometricExpansion, ArcHyperbolicExpansion, BSplineExpansion, GaussianRBFExpansion, InverseQuadraticRBFExpansion
from tnlib.rpn.expansions.combinatorial import CombinatorialExpansion, CombinatorialNormalExpansion
from tnlib.rpn.expansions.densities import NormalExpansion, CauchyExpansion, LaplaceExpansion, GammaExpansion, ExponentialExpansion, Chi2Expansion, HybridProbabilisticExpansion
from tnlib.rpn.expansions.polynomials import Recurrence, PolynomialExpansion, ChebyshevExpansion, HermiteExpansion, LegendreExpansion, LaguerreExpansion, GegenbauerExpansion, JacobiExpansion, BesselExpansion, ReverseBesselExpansion, FibonacciExpansion, LucasExpansion
from tnlib.rpn.expansions.wavelets import WaveletExpansion, HaarWaveletExpansion, BetaWaveletExpansion, ShannonWaveletExpansion, MeyerWaveletExpansion, RickerWaveletExpansion, DoGWaveletExpansion
from tnlib.rpn.reconciliations.base import Factor, Reconciliation
from tnlib.rpn.reconciliations.basic import IdentityReconciliation, ConstantReconciliation, EyeReconciliation, MaskingReconciliation, LowRankReconciliation, RandomMatrixAdaptionReconciliation, HypernetReconciliation, RandomMatrixHypernetReconciliation
from tnlib.rpn.reconciliations.products import HMReconciliation, LPHMReconciliation, DualLPHMReconciliation, DuplicatedPaddingReconciliation
from tnlib.rpn.reconciliations.tensor_train import TensorTrainReconciliation
from tnlib.rpn.head import RPNHead
from tnlib.rpn.layers import RPNLayer, RPN
from tnlib.rpn.presets import mlp, kan, kernel_machine
from tnlib.rpn.remainders import Remainder, ConstantRemainder, ZeroRemainder, IdentityRemainder, LinearRemainder

__all__ = ['ArcHyperbolicExpansion', 'ArcTrigonometricExpansion', 'BSplineExpansion', 'BesselExpansion', 'BetaWaveletExpansion', 'CauchyExpansion', 'ChebyshevExpansion', 'Chi2Expansion', 'CombinatorialExpansion', 'CombinatorialNormalExpansion', 'ConstantReconciliation', 'ConstantRemainder', 'DoGWaveletExpansion', 'DualLPHMReconciliation', 'DuplicatedPaddingReconciliation', 'Expansion', 'ExponentialExpansion', 'ExtendedExpansion', 'EyeReconciliation', 'Factor', 'FibonacciExpansion', 'FourierExpansion', 'GammaExpansion', 'GaussianRBFExpansion', 'GegenbauerExpansion', 'HMReconciliation', 'HaarWaveletExpansion', 'HermiteExpansion', 'HybridProbabilisticExpansion', 'HyperbolicExpansion', 'HypernetReconciliation', 'IdentityExpansion', 'IdentityReconciliation', 'IdentityRemainder', 'InverseQuadraticRBFExpansion', 'JacobiExpansion', 'LPHMReconciliation', 'LaguerreExpansion', 'LaplaceExpansion', 'LegendreExpansion', 'LinearExpansion', 'LinearRemainder', 'LowRankReconciliation', 'LucasExpansion', 'MaskingReconciliation', 'MeyerWaveletExpansion', 'NestedExpansion', 'NormalExpansion', 'PolynomialExpansion', 'RPN', 'RPNHead', 'RPNLayer', 'RandomMatrixAdaptionReconciliation', 'RandomMatrixHypernetReconciliation', 'ReciprocalExpansion', 'Reconciliation', 'Recurrence', 'Remainder', 'ReverseBesselExpansion', 'RickerWaveletExpansion', 'ShannonWaveletExpansion', 'Structure', 'TaylorExpansion', 'TensorTrainReconciliation', 'TrigonometricExpansion', 'WaveletExpansion', 'ZeroRemainder', 'kan', 'kernel_machine', 'mlp']
