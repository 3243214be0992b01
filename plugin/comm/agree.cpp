#include "plugin/comm/agree.h"
#include <ATen/ops/empty.h>

#include <string_view>

#include "plugin/comm/collectives.h"
#include "plugin/comm/observer.h"

namespace shardwright {

std::vector<Shape> fromAllRanks(const Shape& numbers, const Mesh& mesh) {
  if (Observer* observer = Observer::active()) observer->cannotRecord("its ranks exchange shapes or counts");
  Tensor all = at::empty({std::ssize(numbers)}, at::kLong);
  std::ranges::copy(numbers, all.mutable_data_ptr<int64_t>());
  for (int a = mesh.rank() - 1; a >= 0; --a) all = stackAcross(all, mesh.axes[a]);
  all = all.contiguous();
  const auto* begin = all.const_data_ptr<int64_t>();
  std::vector<Shape> rows;
  for (const auto* row = begin; row != begin + all.numel(); row += numbers.size())
    rows.emplace_back(row, row + numbers.size());
  return rows;
}

int64_t checksum(const Tensor& tensor) {
  // A subclass, such as a fake tensor, may have no memory to read.
  if (tensor.is_meta() || tensor.key_set().has(c10::DispatchKey::Python)) return 0;
  const Tensor values = flat(tensor).cpu();
  const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  return static_cast<int64_t>(std::hash<std::string_view>()(bytes));
}

}  // namespace shardwright
