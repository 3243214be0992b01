// A program outside the project, with no Python: rank 0 of a virtual mesh runs a column-parallel product.
#include <ATen/ops/ones.h>
#include <shardwright.h>

#include <iostream>

namespace sw = shardwright;

int main() {
  const sw::Mesh& mesh = sw::Mesh::define({{.name = "tp", .size = 4, .device = "cpu"}}, {});
  const at::Tensor weight = sw::shard(at::ones({3, 8}), sw::parseLayout("S1", mesh, {3, 8}));
  const at::Tensor product = at::ones({5, 3}).mm(weight);
  std::cout << sw::describe(product) << " " << sw::local(product).sizes() << " "
            << sw::local(product).sum().item<float>() << "\n";
}
