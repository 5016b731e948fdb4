"""The judges that gates share. One that a single gate uses lies beside its workload."""
