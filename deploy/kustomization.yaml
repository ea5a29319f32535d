# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes/replicas.yaml, kubernetes/proxy.yaml]
configMapGenerator:
  - name: latentserve-proxy
    files: [haproxy.cfg]
images:
  - name: latentserve
    newName: latentserve # set this to the image in your registry
    newTag: 0.4.0
