target_sources(closeranks PRIVATE
  ancestry.cpp cgroup.cpp cpus.cpp identity.cpp interfaces.cpp launcher_link.cpp launchers.cpp
  peer_signs.cpp sizing.cpp
  accelerators/bootstrap.cpp accelerators/discovery.cpp accelerators/runtimes.cpp
  accelerators/tpu_slice.cpp)
