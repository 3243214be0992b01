// The small tools, and the headers, that the rules of several families share.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "plugin/layout/error.h"
#include "plugin/rules/registry.h"
#include "plugin/tensor/api.h"
#include "plugin/training/gradient.h"

namespace shardwright {

using Kind = Factor::Kind;

/// A new factor for each dim of the argument, which is declared to have them.
Dims factorsOf(Rule& rule, Arg arg, Kind kind = Kind::Free);
/// A list of dims, counted from the front and ascending. None stands for all of them.
Shape dimsNamed(const Call& call, Arg arg, int64_t dims);
/// The dims of a tensor with `dims` dims that are not listed.
Shape otherDims(const Shape& listed, int64_t dims);

Dims pick(const Dims& dims, const Shape& positions);
Dims wholeAt(Dims dims, const Shape& positions);
Dims operator+(Dims front, const Dims& back);
/// Every operand and result has the first operand's dims, which must be whole at `positions`.
void keepOtherDims(Rule& rule, const Shape& positions);
/// Every operand is broadcast to the dims that this returns.
Dims broadcastAll(Rule& rule, Kind kind = Kind::Free);

/// Declarations that many kernels share: no dim is tied to another; all are, as in an elementwise operator;
/// the first result lies as the first operand and its equals do, and the other results are small.
void noFactors(Rule& rule);
void elementwise(Rule& rule);
void likeFirstOperand(Rule& rule);

/// Whether the tensor is sharded and an axis splits that dim.
bool splitsDim(const Tensor& tensor, int64_t dim);
/// Whether the operator writes to its first argument.
bool isInPlace(const Call& call);
/// The operator's name without namespace and overload.
std::string baseName(const c10::OperatorHandle& op);
/// Half precision as float32; any other tensor as it is.
Tensor widened(const Tensor& tensor);
/// A vector as a tensor of `dims` dims that is longer than 1 only in `dim`.
Tensor alongDim(const Tensor& vector, int64_t dim, int64_t dims);
/// `sizes`, but with `size` in `dim`.
Shape sizesWith(at::IntArrayRef sizes, int64_t dim, int64_t size);
/// The order in memory of a result that has channels last if the input has them last, as a convolution's
/// does.
at::IntArrayRef imageOrder(const Tensor& input);
/// Raises unless the one-element tensor is true. A GPU checks it without stalling the stream.
void checkIndices(const Tensor& valid, const std::string& message);

/// Where global indices stand in a piece that holds `held`. One that it lacks gets some valid position.
struct Lookup {
  Tensor positions, found;
};
Lookup lookUp(const Tensor& indices, const IndexSet& held);

}  // namespace shardwright
