#pragma once

#include <span>
#include <vector>

namespace shardwright::planner {

// A small dense linear program, solved by the dual simplex method: minimise cost . x, where x and each row's
// product with x lie in ranges. Costs must not be negative, and coefficients should be of order one.
class Simplex {
 public:
  explicit Simplex(std::vector<double> costs);
  // All rows come before the first solve.
  void addRow(std::span<const double> coefficients, double least, double most);
  // After a solve, ranges may only shrink. The next solve then starts from the last one's basis.
  void setRange(int column, double least, double most);

  // The least cost, if it is below `cutoff`. Otherwise a lower bound that is not, or infinity.
  double solve(double cutoff);
  double value(int column) const { return variables_[column].value; }
  // Each unit by which the column rises above its value adds at least this much to the cost.
  double costOfRising(int column) const;

 private:
  struct Variable {
    double least = 0;
    double most = 0;
    double value = 0;
    bool atMost = false;  // if it is outside the basis
  };

  double& entry(size_t row, size_t column) { return table_[row * free_.size() + column]; }
  double evaluate();
  int leavingRow(bool byIndex) const;
  int enteringColumn(int row, bool rises, bool byIndex);
  void pivot(size_t row, size_t column);

  std::vector<Variable> variables_;  // the columns, then the rows
  std::vector<int> free_;            // the variables outside the basis
  std::vector<int> basis_;
  std::vector<double> table_;  // the cost and then each variable of the basis, in terms of the free ones
};

}  // namespace shardwright::planner
