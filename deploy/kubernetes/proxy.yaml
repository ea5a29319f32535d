apiVersion: apps/v1
kind: Deployment
metadata:
  name: latentserve-proxy
spec:
  replicas: 2
  selector:
    matchLabels: { app: latentserve-proxy }
  template:
    metadata:
      labels: { app: latentserve-proxy }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: haproxy
          image: haproxy:3.0-alpine
          env:
            - { name: PROXY_ADDRESS, value: ":8080" }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - { name: REPLICA_DNS, value: "latentserve-replicas.$(NAMESPACE).svc.cluster.local:8000" }
          ports: [{ name: http, containerPort: 8080 }]
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 768Mi }
          readinessProbe:
            httpGet: { path: /ready, port: http }
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] } # until the Service stops sending connections
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: config, mountPath: /usr/local/etc/haproxy }]
      volumes:
        - { name: config, configMap: { name: latentserve-proxy } }
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve
spec:
  selector: { app: latentserve-proxy }
  sessionAffinity: ClientIP  # a proxy knows only the replicas that have answered through it
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: latentserve-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: latentserve-proxy }
