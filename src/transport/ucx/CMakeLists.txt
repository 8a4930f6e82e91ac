# Only UCX's headers are needed here: its library is loaded at run time.
find_path(CLOSERANKS_UCX_INCLUDE_DIR ucp/api/ucp_version.h DOC "Folder with UCX's headers")

set(ucx_minor 0)
if(EXISTS "${CLOSERANKS_UCX_INCLUDE_DIR}/ucp/api/ucp_version.h")
  file(STRINGS "${CLOSERANKS_UCX_INCLUDE_DIR}/ucp/api/ucp_version.h" ucx_minor
       REGEX "^#define UCP_API_MINOR ")
  string(REGEX MATCH "[0-9]+" ucx_minor "${ucx_minor}")
endif()

target_sources(closeranks PRIVATE devices.cpp)
if(ucx_minor GREATER_EQUAL 13)
  message(STATUS "UCX transport: built with the headers of UCX 1.${ucx_minor}")
  target_sources(closeranks PRIVATE channel.cpp library.cpp ring.cpp ucx_stream.cpp wire_up.cpp
    worker.cpp)
  target_include_directories(closeranks SYSTEM PRIVATE ${CLOSERANKS_UCX_INCLUDE_DIR})
  target_compile_definitions(closeranks_internals INTERFACE CLOSERANKS_HAS_UCX)
else()
  message(STATUS "UCX transport: left out, for lack of the headers of UCX 1.13 or newer")
  target_sources(closeranks PRIVATE absent.cpp)
endif()
