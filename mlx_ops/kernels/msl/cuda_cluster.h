// Lets the threadgroups of a cluster (sm_90 and later) share one row. Where
// there are no clusters, PARTS threadgroups meet through memory instead: see SPLIT in rows.h.

namespace ops {

// Announces that this group runs. No peer writes to its memory before that.
inline void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }

// Leaves every group's `mine` in every group's `slots`, in order of rank.
template <typename T>
inline void share_with_cluster(T* slots, T mine) {
  typedef cooperative_groups::cluster_group Cluster;
  asm volatile("barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x < PARTS) *Cluster::map_shared_rank(slots + Cluster::block_rank(), threadIdx.x) = mine;
  Cluster::sync();
}

}  // namespace ops
