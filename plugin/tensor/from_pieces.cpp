#include "plugin/tensor/from_pieces.h"
#include <ATen/ops/constant_pad_nd.h>

#include <numeric>

#include "plugin/comm/agree.h"
#include "plugin/layout/assemble.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/differentiable.h"
#include "plugin/training/backlog.h"
#include "plugin/training/replica_hashes.h"
#include "support/text.h"

namespace shardwright {
namespace {

// What a rank tells the others of its piece, followed by its sizes.
enum Field : uint8_t { kDims, kDtype, kPlacements, kDevice, kSizes };
constexpr int64_t kMaxJoinedDims = 16;

int64_t hashOf(const std::string& words) { return static_cast<int64_t>(std::hash<std::string>()(words)); }

// A bit for each axis that has replicas.
unsigned replicatedAxes(const std::string& words, const Mesh& mesh) {
  unsigned axes = 0;
  int a = 0;
  for (const char letter : words) {
    a += letter == ',' ? 1 : 0;
    if (letter == 'r' && a < mesh.rank() && mesh.axes[a].size > 1) axes |= 1U << a;
  }
  return axes;
}

Tensor exchangeRows(const Tensor& rows, const Axis& axis, const Shape& send, const Shape& receive) {
  return differentiable(
      rows,
      [&] {
        Shape shape = rows.sizes().vec(), out = send, in = receive;
        shape[0] = std::reduce(receive.begin(), receive.end());
        for (Shape* counts : {&out, &in})
          for (int64_t& count : *counts) count *= product(shape, 1);
        return exchangeFlat(flat(rows), axis, out, in, "all_to_all").view(shape);
      },
      [&axis, send, receive](const Tensor& gradient) {
        return exchangeRows(full(gradient), axis, receive, send);
      });
}

}  // namespace

Piece join(const Tensor& piece, const Mesh& mesh, const std::string& placements, const JoinOptions& options) {
  if (isSharded(piece))
    refuse(options.name, " is sharded already: ", describe(piece), ". Pass sw.local(x), or use sw.reshard.");
  std::string words = support::lower(placements);
  std::erase(words, ' ');
  const unsigned axes = options.compare ? replicatedAxes(words, mesh) : 0;
  ReplicaHash hash(axes != 0 ? at::TensorList(piece) : at::TensorList(),
                   {mesh, options.name, axes, true, options.first});
  Shape report{piece.dim(), static_cast<int64_t>(piece.scalar_type()), hashOf(words),
               static_cast<int64_t>(piece.device().type())};
  report.insert(report.end(), piece.sizes().begin(), piece.sizes().end());
  report.resize(kSizes + kMaxJoinedDims);
  hash.appendTo(report);
  const std::vector<Shape> reports = Backlog::of(mesh).meet(report);
  const std::optional<std::string> unlike = hash.unlike(reports);

  std::vector<Shape> shapes;
  for (const Shape& other : reports) {
    if (other[kDims] > kMaxJoinedDims)
      refuse(options.name, " has more than ", kMaxJoinedDims, " dims. Pass shape=.");
    if (other[kPlacements] != report[kPlacements])
      refuse("the ranks give different placements for ", options.name, ". Give the same on all.");
    if (other[kDtype] != reports[0][kDtype])
      refuse("the pieces of ", options.name, " form no tensor: their dtypes differ, ",
             static_cast<at::ScalarType>(reports[0][kDtype]), " and ",
             static_cast<at::ScalarType>(other[kDtype]), ". Cast them to one.");
    if (axes != 0 && other[kDevice] != report[kDevice])
      refuse("the pieces of ", options.name,
             " are on unlike devices. Put them on the same kind on every rank.");
    shapes.emplace_back(other.begin() + kSizes, other.begin() + kSizes + other[kDims]);
  }

  Tensor data = piece;
  const auto sameDims = [&](const Shape& shape) { return std::ssize(shape) == piece.dim(); };
  if (options.pad && std::ranges::all_of(shapes, sameDims)) {
    const std::vector<Word> parsed = parseWords(placements, mesh, piece.dim());
    Shape amounts;
    for (int64_t d = piece.dim() - 1; d >= 0; --d) {
      const int64_t longest = std::ranges::max(shapes, {}, [&](const Shape& shape) { return shape[d]; })[d];
      const bool split = std::ranges::count(parsed, d, &Word::dim) > 0;
      const int64_t missing = split ? 0 : longest - piece.size(d);
      const int64_t before = options.padsFront && d == 1 ? missing : 0;
      amounts.insert(amounts.end(), {before, missing - before});
      for (Shape& shape : shapes) shape[d] = split ? shape[d] : longest;
    }
    if (std::reduce(amounts.begin(), amounts.end()) > 0)
      data = at::constant_pad_nd(piece, amounts, *options.pad);
  }
  LayoutPtr layout = assemble(mesh, placements, shapes, options.name);
  if (unlike)
    refuse(options.name, " is replicated (R) between ranks ", *unlike,
           ", but their values differ. Give them the same data (seed a sampler by the data-parallel "
           "coordinate, not the rank), or "
           "split that axis, with S0 in the placements or in inputs=.");
  return {data, std::move(layout)};
}

int64_t firstDifference(const std::vector<std::string>& texts, const Mesh& mesh) {
  const Shape counts = std::ranges::max(fromAllRanks({std::ssize(texts)}, mesh));
  if (counts[0] == 0) return -1;
  Shape hashes;
  std::ranges::transform(texts, std::back_inserter(hashes), hashOf);
  hashes.resize(counts[0]);
  const std::vector<Shape> all = fromAllRanks(hashes, mesh);
  for (int64_t k = 0; k < counts[0]; ++k)
    if (std::ranges::any_of(all, [&](const Shape& other) { return other[k] != hashes[k]; })) return k;
  return -1;
}

std::string fingerprint(const Tensor& tensor) {
  return isSharded(tensor) ? describe(tensor) : text(describe(tensor), " ", checksum(tensor.detach()));
}

std::pair<Tensor, Shape> allToAll(const Tensor& rows, const Axis& axis, const Shape& counts) {
  const bool valid = !isSharded(rows) && rows.dim() > 0 && std::ssize(counts) == axis.size &&
                     std::ranges::min(counts) >= 0 &&
                     std::reduce(counts.begin(), counts.end()) == rows.size(0);
  // The counts travel with a check of the arguments, so that one rank's mistake raises on all.
  Shape report = valid ? counts : Shape(axis.size, -1);
  report.push_back(valid ? hashOf(text(rows.dtype(), rows.sizes().slice(1))) : 0);
  needHost("its ranks exchange counts");
  const std::vector<Shape> reports = fromAllRanks(report, Mesh{"", {axis}});
  for (int q = 0; q < axis.size; ++q)
    if (reports[q][0] < 0)
      refuse("all_to_all got bad arguments at coordinate ", q, " of axis '", axis.name,
             "'. Pass a plain tensor (sw.local) and ", axis.size,
             " counts, none negative, that add up to its number of rows.");
  Shape receive;
  for (const Shape& other : reports) {
    if (other.back() != report.back())
      refuse("all_to_all got rows whose shape or dtype differs between ranks. Make them agree.");
    receive.push_back(other[axis.coordinate]);
  }
  return {exchangeRows(rows, axis, counts, receive), receive};
}

}  // namespace shardwright
