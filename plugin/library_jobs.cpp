// The part of torch.ops.shardwright.* behind loading, checkpoints and diagnostics.
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/agree.h"
#include "plugin/comm/check.h"
#include "plugin/comm/group.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/io/file_blocks.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/layout/picture.h"
#include "plugin/operators.h"
#include "plugin/tensor/overwrites.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

using Texts = std::vector<std::string>;

Tensor blankParameter(const Tensor& like, const std::string& mesh, const std::string& placements,
                      at::Device device, std::optional<at::ScalarType> reduceType,
                      std::optional<at::ScalarType> gatherType) {
  const LayoutPtr layout = parseLayout(placements, Mesh::named(mesh), like.sizes().vec());
  const Tensor piece = emptyInOrder(layout->localShape(), like.strides(), like.options().device(device));
  // A tensor that is filled only in part is known by what remains of this. _model/blank.py looks for it.
  if (piece.is_complex() || (piece.is_floating_point() && piece.scalar_type() != at::kFloat4_e2m1fn_x2))
    piece.fill_(std::numeric_limits<double>::quiet_NaN());
  else if (piece.element_size() == 1)
    piece.view(at::kByte).fill_(0x5B);
  else
    piece.fill_(piece.element_size() == 2 ? 0x5A5B : 0x5A5A5A5B);
  Tensor result = wrap(piece, layout, like.strides());
  Record& record = valueOf(result).record();
  markBlank(record);
  record.pinned = true;
  record.weight = Weight::Parameter;
  record.provenance = Provenance::ofParameter(layout->mesh());
  record.gradientSumType = reduceType;
  record.gatherType = gatherType;
  return result;
}

bool isUnfilled(const Tensor& tensor) {
  return isSharded(tensor) && isBlank(valueOf(tensor).record()) && valueOf(tensor).unfetched().numel() > 0;
}

void markWritten(const Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  if (!isSharded(tensor)) return;
  valueOf(tensor).written();
  valueOf(tensor).record().edits = {};
}

std::tuple<std::vector<Shape>, std::vector<Tensor>> blockLists(const Tensor& tensor, int64_t maxBytes) {
  std::tuple<std::vector<Shape>, std::vector<Tensor>> lists;
  for (Block& block : blocksOf(tensor, maxBytes)) {
    std::get<0>(lists).push_back(std::move(block.offsets));
    std::get<1>(lists).push_back(std::move(block.data));
  }
  return lists;
}

std::string pictureOf(const Shape& shape, const std::string& meshName, const std::string& placements) {
  const Mesh& mesh = Mesh::named(meshName);
  const LayoutPtr layout = parseLayout(placements, mesh, shape);
  return text(shapeText(*layout), " on ", mesh.name.substr(0, mesh.name.find('#')), ": ",
              picture(*layout, membersOf(mesh)));
}

std::tuple<Texts, Texts, Texts> remarkColumns(int64_t position) {
  std::tuple<Texts, Texts, Texts> columns;
  for (const traffic::Remark& remark : traffic::remarksSince(position)) {
    std::get<0>(columns).push_back(remark.kind);
    std::get<1>(columns).push_back(remark.text);
    std::get<2>(columns).push_back(remark.module);
  }
  return columns;
}

void checkWhole(const Tensor& tensor, const std::string& meshName) {
  if (!check::isOn() || isSharded(tensor) || tensor.layout() != at::kStrided) return;
  const check::Replica whole{"the whole tensor", checksum(tensor.detach())};
  std::string fault;
  for (const Axis& axis : Mesh::named(meshName).axes)
    fault = check::compare(axis, text("sw.shard(", describe(tensor), ")"), {whole}, fault);
  TORCH_CHECK(fault.empty(), fault);
}

void checkArrival(const std::string& step, const std::string& group, int64_t rank, int64_t ranks) {
  if (!check::isOn()) return;
  const Axis axis{"job", static_cast<int>(ranks), static_cast<int>(rank), group};
  const std::string fault = check::compare(axis, step);
  TORCH_CHECK(fault.empty(), fault);
}

std::vector<Tensor> bytesOfAllRanks(const Tensor& bytes, const std::string& group, const std::string& device,
                                    const std::string& axisName, const std::string& step) {
  const traffic::Cause cause(step.c_str());
  Axis axis = Group::asAxis(group, device);
  axis.name = axisName;
  return fromAllRanks(bytes, axis);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("note_exit() -> ()"), watch::noteExit);
  m.def(conservative("blank_parameter(Tensor like, str mesh, str placements, Device device, ScalarType? "
                     "reduce_dtype=None, ScalarType? gather_dtype=None) -> Tensor"),
        blankParameter);
  m.def(conservative("is_blank(Tensor tensor) -> bool"), isUnfilled);
  m.def(conservative("overwrites_of(Tensor tensor) -> int[][]?"), overwritesOf);
  m.def(conservative("shares_random() -> bool"), SharedRandom::isOpen);
  m.def(conservative("counts_of_ranks(int[] counts, str mesh) -> int[][]"),
        [](const Shape& counts, const std::string& mesh) {
          const traffic::Cause cause("shardwright::local_map");
          const traffic::Diversion unlogged;
          const Unrecorded onHosts;
          return fromAllRanks(counts, Mesh::named(mesh));
        });
  m.def(conservative("mark_written(Tensor tensor) -> ()"), markWritten);
  m.def(conservative("writes_of(Tensor[] tensors) -> int[]"), [](at::TensorList tensors) {
    Shape counts;
    for (const Tensor& tensor : tensors)
      counts.push_back(isSharded(tensor) ? static_cast<int64_t>(valueOf(tensor).record().stamp()) : -1);
    return counts;
  });
  m.def(conservative("is_copied_view(Tensor tensor) -> bool"),
        [](const Tensor& tensor) { return isSharded(tensor) && valueOf(tensor).isDetached(); });
  m.def(conservative("settle(Tensor tensor) -> ()"), [](const Tensor& tensor) {
    const traffic::Cause cause("shardwright::settle");
    settle(tensor);
  });
  m.def(conservative("blocks(Tensor tensor, int max_bytes) -> (int[][], Tensor[])"), blockLists);
  m.def(conservative("read_piece(Tensor tensor, str path, int offset, ScalarType stored) -> ()"), readPiece);

  m.def(conservative("is_virtual(str mesh) -> bool"),
        [](const std::string& mesh) { return isVirtual(Mesh::named(mesh)); });
  m.def(conservative("picture(int[] shape, str mesh, str placements) -> str"), pictureOf);
  m.def(conservative("count_remarks() -> int"), traffic::countRemarks);
  m.def(conservative("remarks_since(int position) -> (str[], str[], str[])"), remarkColumns);
  m.def(conservative("check_whole(Tensor tensor, str mesh) -> ()"), checkWhole);
  m.def(conservative("check_arrival(str step, str group, int rank, int ranks) -> ()"), checkArrival);
  m.def(
      conservative("bytes_of_all_ranks(Tensor bytes, str group, str device, str axis, str step) -> Tensor[]"),
      bytesOfAllRanks);
  m.def(conservative("enter_check(float? timeout) -> float"), check::enter);
  m.def(conservative("leave_check(float timeout) -> ()"), check::leave);
}

}  // namespace shardwright
