// Compiles only if our declarations of XLA's FFI match the installed jaxlib's header.

#include "xla/abi.hpp"
#include "xla/ffi/api/c_api.h"

namespace xla = closeranks::python::xla;

#define SAME_FIELD(ours, our_field, theirs, their_field)                           \
  static_assert(offsetof(xla::ours, our_field) == offsetof(theirs, their_field) && \
                sizeof(xla::ours::our_field) == sizeof(theirs::their_field))
#define SAME(ours, theirs, field) SAME_FIELD(ours, field, theirs, field)

static_assert(xla::kMajorVersion == XLA_FFI_API_MAJOR && xla::kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(xla::kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(xla::kArrayAttribute == XLA_FFI_AttrType_ARRAY);
static_assert(xla::kInt64 == XLA_FFI_DataType_S64);
static_assert(xla::kAborted == XLA_FFI_Error_Code_ABORTED);

// Its name depends on the version.
using TheirExtension = decltype(XLA_FFI_Metadata_Extension::extension_base);

SAME(Extension, TheirExtension, type);
SAME(Version, XLA_FFI_Api_Version, major_version);
SAME(Version, XLA_FFI_Api_Version, minor_version);
SAME(Metadata, XLA_FFI_Metadata, api_version);
SAME(Metadata, XLA_FFI_Metadata, traits);
SAME(MetadataExtension, XLA_FFI_Metadata_Extension, metadata);
SAME(ErrorArguments, XLA_FFI_Error_Create_Args, message);
SAME(ErrorArguments, XLA_FFI_Error_Create_Args, errc);
SAME(Api, XLA_FFI_Api, api_version);
SAME_FIELD(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME_FIELD(Api, create_future, XLA_FFI_Api, XLA_FFI_Future_Create);
SAME_FIELD(Api, finish_future, XLA_FFI_Api, XLA_FFI_Future_SetAvailable);
SAME_FIELD(Api, fail_future, XLA_FFI_Api, XLA_FFI_Future_SetError);
SAME(FutureArguments, XLA_FFI_Future_Create_Args, future);
SAME(FutureArguments, XLA_FFI_Future_SetAvailable_Args, future);
SAME(FutureArguments, XLA_FFI_Future_SetError_Args, future);
SAME(FutureArguments, XLA_FFI_Future_SetError_Args, error);
SAME(Buffer, XLA_FFI_Buffer, data);
SAME(Buffer, XLA_FFI_Buffer, rank);
SAME(Buffer, XLA_FFI_Buffer, dims);
SAME(Buffers, XLA_FFI_Args, size);
SAME(Buffers, XLA_FFI_Rets, size);
SAME_FIELD(Buffers, buffers, XLA_FFI_Args, args);
SAME_FIELD(Buffers, buffers, XLA_FFI_Rets, rets);
SAME(ArrayAttribute, XLA_FFI_Array, dtype);
SAME(ArrayAttribute, XLA_FFI_Array, size);
SAME(ArrayAttribute, XLA_FFI_Array, data);
SAME(Attributes, XLA_FFI_Attrs, size);
SAME(Attributes, XLA_FFI_Attrs, types);
SAME(Attributes, XLA_FFI_Attrs, attrs);
SAME(CallFrame, XLA_FFI_CallFrame, extension_start);
SAME(CallFrame, XLA_FFI_CallFrame, api);
SAME(CallFrame, XLA_FFI_CallFrame, args);
SAME(CallFrame, XLA_FFI_CallFrame, rets);
SAME(CallFrame, XLA_FFI_CallFrame, attrs);
SAME(CallFrame, XLA_FFI_CallFrame, future);
