#include "planner/common/simplex.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "planner/common/basics.h"

namespace shardwright::planner {
namespace {

constexpr double kSimplexNoise = 1e-9;
// After this many pivots, variables are chosen by their index (Bland's rule), which cannot cycle.
constexpr int kGreedyPivots = 50;

}  // namespace

Simplex::Simplex(std::vector<double> costs)
    : variables_(costs.size()), free_(costs.size()), table_(std::move(costs)) {
  std::iota(free_.begin(), free_.end(), 0);
}

void Simplex::addRow(std::span<const double> coefficients, double least, double most) {
  basis_.push_back(static_cast<int>(variables_.size()));
  variables_.push_back({least, most});
  table_.insert(table_.end(), coefficients.begin(), coefficients.end());
}

void Simplex::setRange(int column, double least, double most) {
  variables_[column].least = least;
  variables_[column].most = most;
}

double Simplex::costOfRising(int column) const {
  const auto place = std::ranges::find(free_, column);
  return place == free_.end() || variables_[column].atMost ? 0 : table_[place - free_.begin()];
}

double Simplex::evaluate() {
  double cost = 0;
  for (const int index : basis_) variables_[index].value = 0;
  for (size_t column = 0; column < free_.size(); ++column) {
    Variable& free = variables_[free_[column]];
    free.value = free.atMost ? free.most : free.least;
    if (free.value == 0) continue;
    cost += table_[column] * free.value;
    for (size_t row = 0; row < basis_.size(); ++row)
      variables_[basis_[row]].value += entry(row + 1, column) * free.value;
  }
  return cost;
}

int Simplex::leavingRow(bool byIndex) const {
  int chosen = -1;
  double worst = 0;
  for (int row = 0; row < std::ssize(basis_); ++row) {
    const Variable& v = variables_[basis_[row]];
    const double excess = std::max(v.least - v.value, v.value - v.most);
    if (excess <= kSimplexNoise) continue;
    if (chosen >= 0 && (byIndex ? basis_[row] > basis_[chosen] : excess <= worst)) continue;
    chosen = row;
    worst = excess;
  }
  return chosen;
}

// The free variable that moves the row towards its range at the least cost.
int Simplex::enteringColumn(int row, bool rises, bool byIndex) {
  int chosen = -1;
  double least = kInfinity;
  double steepest = 0;
  for (int column = 0; column < std::ssize(free_); ++column) {
    const Variable& v = variables_[free_[column]];
    const double slope = entry(row + 1, column) * (rises == v.atMost ? -1 : 1);
    if (v.least == v.most || slope <= kSimplexNoise) continue;
    const double price = std::max(0.0, v.atMost ? -table_[column] : table_[column]) / slope;
    const bool ties = std::abs(price - least) <= 1e-13;
    if (ties ? (byIndex ? free_[column] > free_[chosen] : slope <= steepest) : price > least) continue;
    chosen = column;
    least = price;
    steepest = slope;
  }
  return chosen;
}

void Simplex::pivot(size_t row, size_t column) {
  double* solved = &entry(row + 1, 0);
  const double inverse = 1 / solved[column];
  for (size_t k = 0; k < free_.size(); ++k) solved[k] *= -inverse;
  solved[column] = inverse;
  for (size_t other = 0; other <= basis_.size(); ++other) {
    if (other == row + 1) continue;
    double* line = &entry(other, 0);
    const double factor = std::exchange(line[column], 0);
    for (size_t k = 0; k < free_.size(); ++k) line[k] += factor * solved[k];
  }
  std::swap(basis_[row], free_[column]);
}

double Simplex::solve(double cutoff) {
  for (int pivots = 0;; ++pivots) {
    const double cost = evaluate();
    const int row = leavingRow(pivots >= kGreedyPivots);
    if (cost >= cutoff || row < 0) return cost;
    Variable& leaving = variables_[basis_[row]];
    const bool rises = leaving.value < leaving.least;
    const int column = enteringColumn(row, rises, pivots >= kGreedyPivots);
    if (column < 0) return kInfinity;
    leaving.atMost = !rises;
    pivot(row, column);
  }
}

}  // namespace shardwright::planner
