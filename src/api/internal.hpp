#pragma once

// The core's private interface. It is the only header of src/ that the Python bindings include,
// and it is not installed, so none of it is public.

// Communicators, their calls, and calls that are checked without their data.
#include "api/comm_handle.hpp"
#include "api/shape_check.hpp"
#include "collectives/check/shapes.hpp"
#include "collectives/check/validate.hpp"

// The ways to get a communicator.
#include "lifecycle/grow.hpp"
#include "lifecycle/init.hpp"
#include "lifecycle/services.hpp"

// Meshes, sharding and experts.
#include "parallel/experts/expert_layer.hpp"
#include "parallel/form_mesh.hpp"
#include "parallel/sharding.hpp"

// The 8-bit formats.
#include "numerics/quantizer.hpp"
#include "numerics/reduce.hpp"
#include "numerics/wire_codec.hpp"

// What the launcher, the doctor, `closeranks status` and `closeranks trace` ask.
#include "diagnostics/job_status.hpp"
#include "diagnostics/tracer.hpp"
#include "platform/accelerators/bootstrap.hpp"
#include "platform/accelerators/runtimes.hpp"
#include "platform/cgroup.hpp"
#include "platform/cpus.hpp"
#include "platform/identity.hpp"
#include "platform/network/rendezvous_host.hpp"
#include "transport/ucx/devices.hpp"
#include "transport/ucx/ucx.hpp"

// Dtypes, memory, settings, text and threads.
#include "base/dtype.hpp"
#include "base/parse_seconds.hpp"
#include "base/region.hpp"
#include "base/serialize.hpp"
#include "base/setting_names.hpp"
#include "base/settings.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "base/waiter.hpp"
