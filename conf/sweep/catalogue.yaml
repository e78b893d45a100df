# Each built-in task at a size that fills a large GPU.
points:
  - task=rmsnorm task.shape={rows:32768,cols:8192}
  - task=swiglu task.shape={rows:16384,cols:14336}
  - task=softmax task.shape={rows:2048,cols:131072}
  - task=cross_entropy task.shape={rows:8192,vocab:128256}
  - task=topk task.shape={rows:4096,cols:131072,k:50}
  - task=gemm task.shape={m:4096,n:4096,k:4096}
  - task=attention task.shape={batch:2,heads:16,seq:4096,head_dim:128,causal:true}
  # The others, at their default shapes.
  - task=glob(*,exclude=[rmsnorm,swiglu,softmax,cross_entropy,topk,gemm,attention,file,expr])
