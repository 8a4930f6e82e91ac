#pragma once

#include "closeranks/array.hpp"
#include "closeranks/communicator.hpp"
#include "closeranks/errors.hpp"
#include "closeranks/mesh.hpp"
#include "closeranks/types.hpp"
