#pragma once

#include "closeranks/array.hpp"
#include "closeranks/communicator.hpp"
#include "closeranks/errors.hpp"
#include "closeranks/experts.hpp"
#include "closeranks/formats.hpp"
#include "closeranks/mesh.hpp"
#include "closeranks/types.hpp"
