#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "collectives/call.hpp"

// What a rank can tell about its arguments alone. All of these throw std::invalid_argument.
namespace closeranks::internal {

void validate(const Call& call, int rank, int size);

void validate_array(const Array& array, const char* role);
void validate_writable(const Array& array);
void validate_rank(int rank, int size, const char* role);
void validate_wire_format(Wire wire);
void validate_timeout(std::chrono::duration<double> timeout);
void validate_splits(const std::vector<std::int64_t>& splits, int size);
/// Returns `dim` counted from the first dimension.
int validate_dim(int dim, int ndim);
void validate_pieces(const Pieces& pieces, int size, const char* role);

/// As Python prints a tuple.
std::string shape_text(const std::vector<std::int64_t>& shape);

}  // namespace closeranks::internal
