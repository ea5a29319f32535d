# kubectl apply -k deploy/stages
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [stages.yaml]
images:
  - name: latentserve
    newName: latentserve # set this to the image in your registry
    newTag: 0.4.0
