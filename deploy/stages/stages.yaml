# One model across two pods. It needs Kubernetes 1.28, for a pod's index as a label.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: latentserve-stage
spec:
  replicas: 2 # as LATENTSERVE_NNODES is
  serviceName: latentserve-link
  podManagementPolicy: Parallel # no stage is ready without the others
  updateStrategy: { type: OnDelete } # stages of two releases refuse to join, so delete all the pods together
  selector:
    matchLabels: { app: latentserve-stage }
  template:
    metadata:
      labels: { app: latentserve-stage }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: stage
          image: latentserve
          env:
            - { name: LATENTSERVE_MODEL, value: HuggingFaceTB/SmolLM3-3B }
            - { name: LATENTSERVE_NNODES, value: "2" }
            - { name: LATENTSERVE_MASTER_ADDR, value: latentserve-stage-0.latentserve-link }
            - name: LATENTSERVE_NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - name: LATENTSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: latentserve, key: api-key, optional: true }
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            requests: { cpu: "2", memory: 6Gi }
            limits: { cpu: "2", memory: 6Gi }
          readinessProbe: # only the first stage has HTTP. A stage that has lost another exits, and is restarted.
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            exec: { command: [python, -m, latentserve.service.health_check] }
            initialDelaySeconds: 60
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve-link
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: latentserve-stage }
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve-stages
spec:
  selector: { app: latentserve-stage, apps.kubernetes.io/pod-index: "0" }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: latentserve-stage
spec:
  podSelector:
    matchLabels: { app: latentserve-stage }
  ingress:
    - ports: [{ port: 8000 }]
    - from: # the link is neither encrypted nor authenticated
        - podSelector:
            matchLabels: { app: latentserve-stage }
